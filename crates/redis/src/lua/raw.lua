-- Plans a flush of a raw key, as raw.rs describes it, with the commands that a client would use.

local TYPES = { string = '1', hash = '2', zset = '3', list = '4', set = '5' }
local GET = { string = 'GET', hash = 'HGET', zset = 'ZSCORE' }
-- Just below the largest integer, since these sums are of doubles.
local LARGEST = 9.2e18

---Gives a field's text, and the type of key that it belongs to with its name there.
---@param key string
---@param found string the key's type
---@param field string
---@return string|false, string, string
local function raw_cell(key, found, field)
  local kind, name = field:match('^(%a+):?(.*)')
  if found ~= kind then
    return false, kind, name
  elseif kind == 'string' then
    return call('GET', key), kind, name
  end
  return call(GET[kind], key, name), kind, name
end

---The text as JSON, if it is a number in the spelling that Redis itself gives it.
---@param text string
---@param kind string
---@param is_whole boolean
---@return string|nil
local function raw_json(text, kind, is_whole)
  if is_integer(text) or kind == 'zset' then
    return text
  end
  local whole, places = text:match('^-?(%d+)%.(%d*[1-9])$')
  local is_usual = not is_whole and whole and is_integer(whole) and #places <= 17
  return is_usual and '{"$decimal":"' .. text .. '"}' or nil
end

---Gives the values that the conditions are about, as JSON, or nothing if one does not hold.
---@param key string
---@param found string
---@param deadline number
---@return string|nil
local function check_conditions(key, found, deadline)
  local members = {}
  for _ = 1, take_count() do
    local field, may_be_absent, is_whole = take(), take() == '1', take() == '1'
    local low, high = tonumber(take()), tonumber(take())
    local text, kind = raw_cell(key, found, field)
    if field == 'type' then
      text = found ~= 'none' and (TYPES[found] or '0')
    elseif field == 'expiry' then
      text = deadline >= 0 and string.format('%.0f', deadline)
    end
    local json = text and raw_json(text, kind, is_whole)
    local number = json and tonumber(text)
    if number and number >= low and number <= high then
      members[#members + 1] = cjson.encode(field) .. ':' .. json
    elseif text or not may_be_absent then
      return nil
    end
  end
  return '{' .. table.concat(members, ',') .. '}'
end

---@param plan Plan
---@param found string
local function plan_sum(plan, found)
  local key, field, amount = plan.record.key, take(), take()
  local text, kind, name = raw_cell(key, found, field)
  text = text or '0'
  local is_number = kind == 'zset' or is_integer(text) or text:find('^-?%d+%.%d+$')
  local is_whole = is_integer(text) and is_integer(amount)
  if found ~= kind and found ~= 'none' or not is_number then
    error(redis.error_reply('WRONGTYPE another program has put something other than a number there'))
  elseif kind == 'zset' then
    queue(plan, 'ZINCRBY', key, amount, name)
  elseif math.abs(tonumber(text) + tonumber(amount)) > LARGEST then
    error(redis.error_reply('WRONGTYPE another program has put a number there that would overflow'))
  elseif kind == 'hash' then
    queue(plan, is_whole and 'HINCRBY' or 'HINCRBYFLOAT', key, name, amount)
  else
    queue(plan, is_whole and 'INCRBY' or 'INCRBYFLOAT', key, amount)
  end
end

---Gives the other keys of a record that lies at the raw key what that key gets.
---@param plan Plan
---@param record Record
---@param deletes boolean
---@param new number|nil
---@param asks boolean
local function plan_siblings(plan, record, deletes, new, asks)
  local parts = record.base .. '~parts'
  if record.base == '' or call('EXISTS', record.index, parts) == 0 then
    return
  elseif asks and call('EXISTS', parts) == 1 then
    error(redis.error_reply('UNFIT'))
  end
  local fields = container_fields(record)
  if not are_declared(record, fields) then
    plan.undeclared = fields
  elseif deletes then
    for _, field in ipairs(fields) do
      queue(plan, 'UNLINK', container_key(record, field))
    end
    queue(plan, 'UNLINK', record.index, record.texts)
  else
    local siblings = new_plan(record)
    siblings.commands = plan.commands
    plan_expiry(siblings, fields, new)
  end
end

---Gives no plan if the caller guessed wrongly whether there is an expiry.
---@param record Record
---@param asks boolean
---@param stop integer
---@return Plan|nil
local function plan_raw_key(record, asks, stop)
  local key = record.key
  local deletes, guess, expiry, given = take() == '1', take(), take(), take()
  local plan = new_plan({ kind = 'raw', key = key, base = '', index = '', texts = '' })
  local found, deadline = deletes and 'none' or call('TYPE', key).ok, call('PEXPIRETIME', key)
  if guess == (deadline >= 0 and 'none' or 'some') then
    return nil
  end
  plan.answer = check_conditions(key, found, deadline)
  if not plan.answer then
    error(redis.error_reply('UNFIT'))
  elseif deletes then
    queue(plan, 'UNLINK', key)
  end
  while position < stop do
    plan_sum(plan, found)
  end
  if given ~= '' and expiry == 'keep' then
    queue(plan, 'PEXPIREAT', key, given, 'NX')
  elseif given ~= '' then
    queue(plan, 'PEXPIREAT', key, given)
  elseif expiry == 'set' then
    queue(plan, 'PERSIST', key)
  end
  if deletes or expiry == 'set' or given ~= '' and deadline < 0 then
    plan_siblings(plan, record, deletes, tonumber(given), asks)
  end
  return plan
end

---Whatever keeps a flush's questions from a yes makes it unfit. Their callers then ask Redis.
---@param stop integer
---@return Plan|nil
local function plan_raw(stop)
  local record, asks = take_record(), take() == '1'
  record.kind = 'hash'
  local is_planned, plan = pcall(plan_raw_key, record, asks, stop)
  if not is_planned then
    error(asks and 'UNFIT key' or plan, 0)
  elseif plan and not asks then
    plan.answer = nil
  end
  return plan
end
