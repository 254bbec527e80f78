-- Stores an entry, if the key still holds the lease. `entry/mod.rs` has the layout.
-- ARGV: the lease's token, the entry, its lifetime in ms (0 for none).
local token, entry = ARGV[1], ARGV[2]
-- Offsets are text, since Redis 7.0 takes longer to format a Lua number than to run the command.
if redis.pcall('GETRANGE', KEYS[1], '4', '11') ~= token then
  local head = redis.pcall('GETRANGE', KEYS[1], '0', '59')
  if type(head) ~= 'string' or #head < 60 or head:sub(5, 11) ~= token:sub(1, 7) then
    return 0
  end
  -- `due.lua` ran during the load. The due time, id and stamp stay as it left them.
  entry = entry:sub(1, 20) .. head:sub(21, 36) .. entry:sub(37, 52) .. head:sub(53, 60) .. entry:sub(61)
end
if ARGV[3] == '0' then
  redis.call('SET', KEYS[1], entry)
else
  redis.call('SET', KEYS[1], entry, 'PX', ARGV[3])
end
return 1
