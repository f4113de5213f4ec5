-- Reads a record with its fences.

local record, fences, containers = take_record(), {}, {}
local cells
for i = 2, #KEYS do
  fences[i - 1] = call('GET', KEYS[i]) or ''
end
check_type(record.key, record.kind)
if record.kind == 'string' then
  local text = call('GET', record.key)
  cells = text and { '', text } or {}
elseif record.kind == 'zset' then
  cells = call('ZRANGE', record.key, 0, -1, 'WITHSCORES')
else
  cells = call('HGETALL', record.key)
end
for i, field in ipairs(container_fields(record)) do
  containers[i] = { field, contents(record.base .. '#' .. field) }
end
local notes = record.kind == 'hash' and call('HGETALL', record.index) or {}
return { fences, deadline_of(record) or -1, cells, notes, containers }
