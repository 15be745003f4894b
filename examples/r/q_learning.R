# Tabular Q-learning, for Discrete observations and actions. It respects action masks, logs its
# TD error, and can be evaluated, saved and loaded.
library(jsonlite)

DEFAULTS <- list(alpha = 0.5, epsilon = 0.05)
EMPTY_OBJECT <- setNames(list(), character())

open_run <- function(open) {
  if (!is.numeric(open$observations) || length(open$observations) != 1 ||
      !is.numeric(open$actions) || length(open$actions) != 1) {
    stop("it needs Discrete observations and actions.")
  }
  set.seed(open$seed)
  # rlwire refuses any option that the response does not list.
  settings <<- modifyList(DEFAULTS, open$options[names(open$options) %in% names(DEFAULTS)])
  discount <<- open$discount
  Q <<- matrix(0, open$observations, open$actions)
  is_learning <<- TRUE
  list(options = settings, capabilities = c("learning", "state", "values"), repeatable = TRUE)
}

take_step <- function(request) {
  state <- request$observation + 1  # rlwire counts from 0, and R from 1.
  candidates <- seq_len(ncol(Q))
  if (!is.null(request$action_mask)) candidates <- which(request$action_mask == 1)
  response <- EMPTY_OBJECT
  if (is_learning && is.null(request$first)) {
    # Truncation is not termination, so a truncated step bootstraps too.
    next_value <- if (request$terminated) 0 else discount * max(Q[state, candidates])
    td_error <- request$reward + next_value - Q[last_index]
    Q[last_index] <<- Q[last_index] + settings$alpha * td_error
    response$log <- list(td_error = abs(td_error))
  }
  if (!is_learning || runif(1) >= settings$epsilon) {
    candidates <- candidates[Q[state, candidates] == max(Q[state, candidates])]
  }
  # Evaluation draws no random numbers, so it does not affect training.
  action <- candidates[if (is_learning) sample.int(length(candidates), 1) else 1]
  last_index <<- cbind(state, action)
  response$action <- action - 1
  response
}

set_learning <- function(learning) {
  is_learning <<- learning
  EMPTY_OBJECT
}

set_state <- function(state) {
  if (!identical(dim(state), dim(Q))) {
    stop(sprintf("the state has shape (%s), expected (%s).",
                 toString(dim(state)), toString(dim(Q))))
  }
  Q <<- state
  EMPTY_OBJECT
}

handle_request <- function(request) {
  if (!is.null(request$observation)) return(take_step(request))
  switch(names(request),
    open = open_run(request$open),
    learning = set_learning(request$learning),
    values = list(values = Q[request$values + 1, , drop = FALSE]),
    get_state = list(state = Q),
    set_state = set_state(request$set_state)
  )
}

input <- file("stdin", "r")
while (length(line <- readLines(input, n = 1))) {
  response <- tryCatch(
    handle_request(fromJSON(line)),
    error = function(condition) list(error = conditionMessage(condition))
  )
  writeLines(toJSON(response, auto_unbox = TRUE, digits = I(17)))  # The default is four digits.
  flush(stdout())
}
