-- Applies flushes of one slot and one writer. It answers only for those that were not plainly applied.

---Gives the members of the largest container that it wrote.
---@param plan Plan
---@param deadline number|nil
---@return integer|nil
local function commit(plan, deadline)
  local record, most = plan.record, nil
  for _, command in ipairs(plan.commands) do
    call(unpack(command))
  end
  for field, kind in pairs(plan.containers) do
    local count = call(COUNT[kind], record.base .. '#' .. field)
    most = math.max(most or 0, count)
    if count == 0 then
      call('HDEL', record.index, field)
    end
  end
  if deadline and record.kind == 'hash' and not deadline_of(record) then
    call('HSET', record.index, PLACEHOLDER, '')
    call('PEXPIREAT', record.index, string.format('%.0f', deadline))
  end
  return most
end

---@param failure any
---@return string
local function message(failure)
  return type(failure) == 'table' and failure.err or tostring(failure)
end

---Gives what is to be said of the flush, if anything.
---@param mark Mark
---@param stop integer
---@return Reply|nil
local function write_flush(mark, stop)
  local name, answer, releases, cancelled_key, cancelled = take(), take(), take(), take(), tonumber(take())
  local sequence, reply = tonumber(name) or 0, nil
  if covers(mark, sequence) then
    return mark.answers[name] and { 'answer', mark.answers[name] } or { 'known' }
  elseif cancelled then
    local other = cancelled_key == KEYS[2] and mark or load_mark(cancelled_key)
    if covers(other, cancelled) then
      return { 'late' }
    end
    insert(other, cancelled)
    save_mark(cancelled_key, other)
  elseif position < stop then
    local is_planned, plan, deadline = pcall(plan_flush, stop)
    if not is_planned then
      return { 'error', message(plan) }
    elseif not plan then
      return { 'guess' }
    elseif #plan.needs > 0 then
      return { 'needs', plan.needs }
    end
    local is_written, most = pcall(commit, plan, deadline)
    if not is_written then
      return { 'torn', message(most) }
    end
    reply = most and { 'members', most }
  end
  insert(mark, sequence)
  for released in releases:gmatch('%d+') do
    mark.answers[released] = nil
  end
  mark.answers[name] = answer ~= '' and answer or nil
  return reply
end

---One increment of a hash that has no other keys is one command, which fails whole.
---@param mark Mark
---@param replies Reply
---@return integer count
local function write_counters(mark, replies)
  local count, attempt = take_count(), redis.pcall
  for first = 1, count, 1000 do
    local last, indexes = math.min(first + 999, count), {}
    for i = 1, last - first + 1 do
      indexes[i] = '{' .. args[position + 4 * i - 2] .. '}~types'
    end
    local are_plain = attempt('EXISTS', unpack(indexes)) == 0
    for i = first, last do
      local at = position
      local sequence, range = tonumber(args[at + 1]) or 0, #mark.lasts
      local is_next = mark.lasts[range] == sequence - 1
      position = at + 4
      if is_next or not covers(mark, sequence) then
        local is_plain = are_plain or attempt('EXISTS', indexes[i - first + 1]) == 0
        if not is_plain or type(attempt('HINCRBY', args[at + 2], args[at + 3], args[at + 4])) ~= 'number' then
          replies[#replies + 1] = { i, { 'plan' } }
        elseif is_next then
          mark.lasts[range] = sequence
        else
          insert(mark, sequence)
        end
      end
    end
  end
  return count
end

local mark, replies = load_mark(KEYS[2]), {}
if #args == 0 then
  return replies
end
local number = write_counters(mark, replies)
while position < #args do
  local count = take_count()
  local stop = position + count
  local reply = write_flush(mark, stop)
  position, number = stop, number + 1
  replies[#replies + 1] = reply and { number, reply } or nil
end
save_mark(KEYS[2], mark)
return replies
