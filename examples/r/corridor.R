# Walk from near 0 to 1, with Gaussian noise. Action 0 steps left, and action 1 steps right.
input <- file("stdin", "r")
while (length(line <- readLines(input, n = 1))) {
  request <- jsonlite::fromJSON(line)
  if (!is.null(request$open)) {
    set.seed(request$open$seed)
    response <- list(observations = list(low = 0, high = 1), actions = 2, repeatable = TRUE)
  } else if (!is.null(request$reset)) {
    response <- list(observation = x <- runif(1, 0, 0.1))
  } else {
    x <- min(max(x + c(-0.1, 0.1)[request$action + 1] + rnorm(1, sd = 0.02), 0), 1)
    response <- list(observation = x, reward = -1, terminated = x == 1)
  }
  writeLines(jsonlite::toJSON(response, auto_unbox = TRUE, digits = NA)); flush(stdout())
}
