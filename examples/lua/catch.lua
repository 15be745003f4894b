-- A game with its own main loop: move a paddle to catch a falling ball. It connects to rlwire on
-- the port in its first argument, and reads each move from there instead of from the keyboard.
local json = require("dkjson")
local socket = require("socket")

local WIDTH = 5
local HEIGHT = 6

local function connect_with_retry(port)
  for _ = 1, 600 do -- The game may start before rlwire does.
    local connection = socket.connect("127.0.0.1", port)
    if connection then
      connection:setoption("tcp-nodelay", true)
      return connection
    end
    socket.sleep(0.1)
  end
  error("cannot connect to port " .. port)
end

local rlwire = connect_with_retry(arg[1] or 5000)

-- Sends `response` to the last request, if there was one. Returns the next reset or action.
local function read_next_request(response)
  if response then rlwire:send(json.encode(response) .. "\n") end
  local line = rlwire:receive("*l")
  if not line then os.exit(0) end -- The experiment has ended.
  local request = json.decode(line)
  if not request.open then return request end
  math.randomseed(request.open.seed)
  return read_next_request({
    observations = { count = { WIDTH, HEIGHT, WIDTH }, start = 1 },
    actions = { count = 3, start = -1 }, -- The paddle's move: -1, 0 or 1.
    repeatable = true,
  })
end

read_next_request()
while true do -- Each iteration is an episode.
  local ball_x = math.random(WIDTH)
  local ball_y = HEIGHT
  local paddle_x = (WIDTH + 1) // 2
  while true do -- Each iteration is a frame.
    local has_landed = ball_y == 1
    local request = read_next_request({
      observation = { ball_x, ball_y, paddle_x },
      reward = has_landed and (ball_x == paddle_x and 1 or -1) or 0,
      terminated = has_landed,
    })
    if request.reset then break end
    paddle_x = math.max(1, math.min(WIDTH, paddle_x + request.action))
    ball_y = ball_y - 1
  end
end
