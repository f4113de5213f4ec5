-- A record's holds: a hash of the open ones with their head, their deadlines, and a key for each settled one.

---Gives a digest and what it is of, unless that is as the caller saw it before: whether the record
---exists, its deadline, its head, each hold that is named, and then the earliest ones.
---@param record Record
---@return Reply|nil
local function look_at_holds(record)
  local digest, now, page, open, due = take(), take(), take(), record.base .. '~holds', record.base .. '~due'
  local exists = call('EXISTS', record.key, record.kind == 'hash' and record.index or record.key)
  local head = call('HGET', open, '')
  local found = { exists > 0 and '1' or '', string.format('%.0f', deadline_of(record) or -1), head or '' }
  for _ = 1, take_count() do
    local id = take()
    found[#found + 1] = head and call('HGET', open, id) or call('GET', record.base .. '~settled:' .. id) or ''
  end
  if head then
    local ids = call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', '0', page)
    ids[#ids + 1] = call('ZRANGEBYSCORE', due, '(' .. now, '+inf', 'LIMIT', '0', '1')[1]
    for _, id in ipairs(ids) do
      found[#found + 1] = call('HGET', open, id) or ''
    end
  end
  local own = redis.sha1hex(cmsgpack.pack(found))
  return own ~= digest and { own, found } or nil
end
