-- Dumps a record, and restores that as one of its copies, as copies.rs describes it.

-- A larger record is not copied: its dump would hold up the server at each flush.
local COPY_BYTES = 2 ^ 20
-- Far longer than a dump can be on its way.
local STAMP_SECONDS = '3600'

---@param record Record
---@param fields string[]
---@return string[]
local function all_keys(record, fields)
  local keys = { record.key, record.index, record.texts }
  for _, field in ipairs(fields) do
    keys[#keys + 1] = container_key(record, field)
  end
  return keys
end

---Gives the stamp, the fence, the fields with keys of their own, and three strings for each key
---that exists: what follows the base in its name, its deadline and its dump.
---@param record Record
---@param fields string[]
---@return Reply
local function dump(record, fields)
  local last = math.max(take_count(), tonumber(call('GET', record.base .. '~stamp')) or 0)
  local stamp, keys, bytes, parts = string.format('%.0f', last + 1), all_keys(record, fields), 0, {}
  for _, key in ipairs(keys) do
    bytes = bytes + (call('MEMORY', 'USAGE', key) or 0)
  end
  for i, key in ipairs(bytes <= COPY_BYTES and keys or {}) do
    local payload = call('DUMP', key)
    if payload then
      parts[#parts + 1] = i == 1 and '' or key:sub(#record.base + 1)
      parts[#parts + 1] = string.format('%.0f', math.max(call('PEXPIRETIME', key), 0))
      parts[#parts + 1] = payload
    end
  end
  call('SET', record.base .. '~stamp', stamp, 'EX', STAMP_SECONDS)
  return { stamp, call('GET', KEYS[2]) or '', fields, parts }
end

---Gives the stamp that the copy had. It keeps a later dump than this one.
---@param record Record
---@param fields string[]
---@return string|table
local function restore(record, fields)
  local stamp, found = take_count(), tonumber(call('GET', record.base .. '~stamp')) or 0
  if found < stamp then
    local keys, failure = all_keys(record, fields), nil
    for _, key in ipairs(keys) do
      call('UNLINK', key)
    end
    while position < #args and not failure do
      local ending, deadline, payload = take(), take(), take()
      keys[#keys + 1] = ending == '' and record.key or record.base .. ending
      failure = redis.pcall('RESTORE', keys[#keys], deadline, payload, 'ABSTTL', 'REPLACE').err
    end
    if failure then
      -- No copy is better than half of one.
      for _, key in ipairs(keys) do
        call('UNLINK', key)
      end
      return redis.error_reply(failure)
    end
    call('SET', record.base .. '~stamp', string.format('%.0f', stamp), 'EX', STAMP_SECONDS)
  end
  return string.format('%.0f', found)
end

if args[1] == 'dump' or args[1] == 'restore' then
  local step, record = take() == 'dump' and dump or restore, take_record()
  local fields = call('TYPE', record.index).ok == 'hash' and container_fields(record) or {}
  return are_declared(record, fields) and step(record, fields) or { 'keys', fields }
end
