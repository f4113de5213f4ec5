-- A writer's fence: its ranges of sequences, then a line for each answer that is kept.

---@class Mark
---@field firsts number[]
---@field lasts number[]
---@field answers table<string, string>

local FENCE_SECONDS = '691200'

---@param key string
---@return Mark
local function load_mark(key)
  if not (redis.acl_check_cmd('GET', key) and redis.acl_check_cmd('SET', key, '')) then
    error(redis.error_reply('NOPERM this user may not read and write the fence'))
  end
  local text = call('GET', key) or ''
  local mark = { firsts = {}, lasts = {}, answers = {} }
  for first, last in text:match('^[^\n]*'):gmatch('(%d+)-(%d+)') do
    mark.firsts[#mark.firsts + 1], mark.lasts[#mark.lasts + 1] = tonumber(first), tonumber(last)
  end
  for sequence, answer in text:gmatch('\n(%d+) ([^\n]*)') do
    mark.answers[sequence] = answer
  end
  return mark
end

---@param key string
---@param mark Mark
local function save_mark(key, mark)
  local ranges = {}
  for i, first in ipairs(mark.firsts) do
    ranges[i] = string.format('%.0f-%.0f', first, mark.lasts[i])
  end
  local lines = { table.concat(ranges, ',') }
  for sequence, answer in pairs(mark.answers) do
    lines[#lines + 1] = sequence .. ' ' .. answer
  end
  call('SET', key, table.concat(lines, '\n'), 'EX', FENCE_SECONDS)
end

---Finds the last range that starts at or below a sequence, and says whether it holds it.
---@param mark Mark
---@param sequence number
---@return boolean, integer
local function covers(mark, sequence)
  local i = #mark.firsts
  while i > 0 and mark.firsts[i] > sequence do
    i = i - 1
  end
  return i > 0 and sequence <= mark.lasts[i], i
end

---Whether it holds none of these sequences.
---@param mark Mark
---@param first number
---@param last number
---@return boolean
local function is_free(mark, first, last)
  local _, i = covers(mark, last)
  return i == 0 or mark.lasts[i] < first
end

---Adds a range that is free, or empty.
---@param mark Mark
---@param first number
---@param last number
local function insert(mark, first, last)
  if last < first then
    return
  end
  local firsts, lasts = mark.firsts, mark.lasts
  local _, i = covers(mark, first)
  if lasts[i] == first - 1 then
    lasts[i] = last
  else
    i = i + 1
    table.insert(firsts, i, first)
    table.insert(lasts, i, last)
  end
  if firsts[i + 1] == last + 1 then
    table.remove(firsts, i + 1)
    table.remove(lasts, i)
  end
end
