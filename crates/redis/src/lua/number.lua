-- Lua's numbers are doubles, so integers stay text: they are compared here and added by Redis.

---Compares two integers in their usual spelling.
---@param a string
---@param b string
---@return boolean
local function is_below(a, b)
  local is_negative = a:byte() == 45
  if is_negative ~= (b:byte() == 45) then
    return is_negative
  elseif is_negative then
    a, b = b, a
  end
  return #a < #b or #a == #b and a < b
end

---@param text string
---@return boolean
local function is_integer(text)
  return (text == '0' or text:find('^-?[1-9]%d*$') ~= nil)
    and not is_below(text, '-9223372036854775808')
    and not is_below('9223372036854775807', text)
end

---Adds and clamps as doubles. Gives nothing where the result could be wrong.
---@param text string
---@param add string
---@param low string
---@param high string
---@param limit number
---@return string|nil
local function float_result(text, add, low, high, limit)
  local is_float = text:find('^-?%d+%.%d+$') or text:find('^-?%d+%.?%d*e[-+]?%d+$')
  local sum = (is_float or is_integer(text)) and tonumber(text) + tonumber(add)
  if not sum or math.abs(sum) >= limit then
    return nil
  end
  sum = math.min(math.max(sum, tonumber(low) or sum), tonumber(high) or math.huge)
  local result = string.format('%.15g', sum)
  if tonumber(result) ~= sum then
    result = string.format('%.17g', sum)
  end
  return result:find('[.e]') and result or result .. '.0'
end
