-- Reads some fields of a record, with its deadline and fences. Of a long value it gives nothing.
--
-- KEYS[1] never exists, so Redis runs nothing in a slot that is half moved. Then come the record's
-- key, its index of types, and the fences.

local LONGEST_MANIFEST = 128
local key, index = KEYS[2], KEYS[3]
local kind, deadline = redis.call('TYPE', key).ok, redis.call('PEXPIRETIME', key)
local values, fences = {}, {}
for i, field in ipairs(ARGV) do
  if kind == 'hash' and redis.call('HSTRLEN', key, field) <= LONGEST_MANIFEST then
    values[i] = redis.call('HGET', key, field)
  else
    values[i] = kind == 'string' and redis.call('GETRANGE', key, 0, LONGEST_MANIFEST)
  end
end
for i = 4, #KEYS do
  fences[i - 3] = redis.call('GET', KEYS[i])
end
return { kind == 'none' and redis.call('PEXPIRETIME', index) or deadline, values, fences }
