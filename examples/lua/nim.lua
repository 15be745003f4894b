-- A turn-based game on standard input and output. Two players take 1 to 3 stones from a pile in
-- turn, and the one who takes the last stone wins.
local json = require("dkjson")

local MAX_STONES = 12
local OPPONENTS = { first = "second", second = "first" }
local stones, player

local function create_turn(fields)
  local action_mask = {}
  for count = 1, 3 do action_mask[count] = count <= stones and 1 or 0 end
  fields.observation = stones
  fields.info = { action_mask = action_mask }
  return fields
end

local function respond(request)
  if request.open then
    math.randomseed(request.open.seed)
    local task = { observations = MAX_STONES + 1, actions = { count = 3, start = 1 } }
    return { players = { first = task, second = task }, repeatable = true }
  elseif request.reset then
    stones = math.random(MAX_STONES - 3, MAX_STONES)
    player = "first"
    return { players = { [player] = create_turn({}) } }
  elseif request.truncate then -- The player whose turn it is has its last observation already.
    return { players = { [OPPONENTS[player]] = create_turn({ truncated = true }) } }
  end
  stones = math.max(stones - request.actions[player], 0)
  if stones == 0 then
    local winner = create_turn({ reward = 1, terminated = true })
    local loser = create_turn({ reward = -1, terminated = true })
    return { players = { [player] = winner, [OPPONENTS[player]] = loser } }
  end
  player = OPPONENTS[player]
  return { players = { [player] = create_turn({}) } }
end

for line in io.lines() do
  print(json.encode(respond(json.decode(line))))
  io.stdout:flush()
end
