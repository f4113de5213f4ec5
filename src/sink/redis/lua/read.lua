-- Reads a record with its fences. A large set is left for the caller to read in pages. Any other
-- large record is answered with 'large', until the caller says that its turn has come.

local LARGE = 10000
local record, has_turn = take_record(), take() == 'large'
local fences, containers, large_sets, notes = {}, {}, {}, {}
local cells, size = {}, 0
check_type(record.key, record.kind)
if record.kind ~= 'string' then
  size = call(record.kind == 'zset' and 'ZCARD' or 'HLEN', record.key)
end
for _, field in ipairs(container_fields(record)) do
  local key = record.base .. '#' .. field
  local kind = call('TYPE', key).ok
  -- Another program may have removed the key, or put something else there.
  local count = COUNT[kind] and call(COUNT[kind], key) or 0
  if kind == 'set' and count > LARGE then
    large_sets[#large_sets + 1] = field
  elseif count > 0 then
    containers[#containers + 1], size = { field, kind }, size + count
  end
end
if size > LARGE and not has_turn then
  return 'large'
end

for i = 2, #KEYS do
  fences[i - 1] = call('GET', KEYS[i]) or ''
end
if record.kind == 'string' then
  local text = call('GET', record.key)
  cells = text and { '', text } or cells
elseif record.kind == 'zset' then
  cells = call('ZRANGE', record.key, 0, -1, 'WITHSCORES')
else
  cells, notes = call('HGETALL', record.key), call('HGETALL', record.index)
end
for i = 1, #notes, 2 do
  notes[i + 1] = current_note(record, notes[i], notes[i + 1])
end
for _, container in ipairs(containers) do
  container[3] = contents(record.base .. '#' .. container[1], container[2])
end
return { fences, deadline_of(record) or -1, cells, notes, containers, large_sets }
