-- One edit of a cell of a chunked value. Stamps have 19 digits, so they compare as text.

local key, action, least, most = KEYS[1], ARGV[1], ARGV[2], ARGV[3]
local stamp, deadline, data = ARGV[4], ARGV[5], ARGV[6]
local found = redis.call('HGET', key, 'stamp')
local is_expected = found and least <= found and found <= most
if action == 'create' and found or action ~= 'create' and not is_expected then
  return 0
elseif action == 'remove' then
  return redis.call('UNLINK', key)
end
if data then
  redis.call('HSET', key, 'data', data)
end
redis.call('HSET', key, 'stamp', stamp)
if action == 'create' then
  redis.call('PEXPIRE', key, deadline)
elseif deadline == '' then
  redis.call('PERSIST', key)
else
  redis.call('PEXPIREAT', key, deadline)
end
return 1
