-- Goes in front of a write token's script, on one line. Lua reaches a global only by its name, so
-- these locals hide every way to the real `call` and `pcall`.

local redis = (function(real, forbidden)
  local find, lower, match, type = string.find, string.lower, string.match, type

  ---Redis compares names only up to a zero byte.
  ---@param word any
  ---@return string
  local function spell(word)
    return type(word) == 'string' and match(lower(word), '^%Z*') or ''
  end

  ---@param first any
  ---@param second any
  ---@return table|nil
  local function refusal(first, second)
    local name = spell(first)
    if find(forbidden, ' ' .. name .. '|', 1, true) then
      name = name .. '|' .. spell(second)
    end
    if find(forbidden, ' ' .. name .. ' ', 1, true) then
      return { err = "NOPERM coalescer: the '" .. name .. "' command needs an admin token" }
    end
    return nil
  end

  local guarded = {}
  for name, member in pairs(real) do
    guarded[name] = member
  end
  guarded.pcall = function(...)
    return refusal(...) or real.pcall(...)
  end
  guarded.call = function(...)
    local refused = refusal(...)
    if refused then
      error(refused)
    end
    return real.call(...)
  end
  return guarded
end)(redis, 'FORBIDDEN')
-- luacheck: ignore 211 221
---@diagnostic disable-next-line: unused-local, unbalanced-assignments
local server, _G, getfenv, setfenv, load, loadstring = redis
