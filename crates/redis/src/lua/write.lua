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
    local count = call(COUNT[kind], container_key(record, field))
    most = math.max(most or 0, count)
    if count == 0 and record.kind == 'hash' then
      call('HDEL', record.index, field)
    end
  end
  if plan.string_mark and call('EXISTS', record.key) == 0 then
    call('SET', plan.string_mark, '', 'EX', MARK_SECONDS)
  elseif plan.string_mark then
    call('UNLINK', plan.string_mark)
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
    insert(other, cancelled, cancelled)
    save_mark(cancelled_key, other)
  elseif position < stop then
    local is_planned, plan, deadline = pcall(args[position + 1] == 'raw' and plan_raw or plan_flush, stop)
    if not is_planned then
      return { 'error', message(plan) }
    elseif not plan then
      return { 'guess' }
    elseif plan.undeclared then
      return { 'keys', plan.undeclared }
    elseif #plan.needs > 0 then
      return { 'needs', plan.needs }
    end
    local is_written, most = pcall(commit, plan, deadline)
    if not is_written then
      return { 'torn', message(most) }
    end
    answer = plan.answer or answer
    reply = plan.answer and { 'answer', answer } or (most or deadline) and { 'left', most or false, deadline }
  end
  insert(mark, sequence, sequence)
  for released in releases:gmatch('%d+') do
    mark.answers[released] = nil
  end
  mark.answers[name] = answer ~= '' and answer or nil
  return reply
end

---Flushes with consecutive sequences that each add to the same field of a hash. One that has no
---other keys takes one command, which fails whole. Any other is sent back, to come with a plan.
---After the fence, KEYS holds each such run's keys, and then their indexes.
---@param mark Mark
---@param replies Reply
---@param number integer how many flushes came before
---@return integer number
local function write_counters(mark, replies, number)
  local first, field, amounts = take_count(), take(), cmsgpack.unpack(take())
  local count, attempt, kind_of, keys = #amounts, redis.pcall, type, KEYS
  local before = 2 + 2 * number
  local is_new = is_free(mark, first, first + count - 1)
  local are_plain = is_new and attempt('EXISTS', unpack(keys, before + count + 1, before + 2 * count)) == 0
  local unnoted = first
  for i = 1, count do
    local is_known = not is_new and covers(mark, first + i - 1)
    local is_plain = are_plain or not is_known and attempt('EXISTS', keys[before + count + i]) == 0
    if not is_plain or kind_of(attempt('HINCRBY', keys[before + i], field, amounts[i])) ~= 'number' then
      replies[#replies + 1] = not is_known and { number + i, { 'plan' } } or nil
      insert(mark, unnoted, first + i - 2)
      unnoted = first + i
    end
  end
  insert(mark, unnoted, first + count - 1)
  return number + count
end

local mark, replies = load_mark(KEYS[2]), {}
if #args == 0 then
  return replies
end
local number = 0
for _ = 1, take_count() do
  number = write_counters(mark, replies, number)
end
while position < #args do
  local count = take_count()
  local stop = position + count
  local reply = write_flush(mark, stop)
  position, number = stop, number + 1
  replies[#replies + 1] = reply and { number, reply } or nil
end
-- Also if it is unchanged: a WAIT that follows covers only what this connection has written.
save_mark(KEYS[2], mark)
return replies
