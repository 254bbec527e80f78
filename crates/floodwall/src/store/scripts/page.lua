-- Changes one page of a Bloom filter. `store/page.rs` describes the layout.
-- ARGV[1] names the step. Some proxies want `KEYS[1]` written out in each call.
local MAGIC, HEADER, COUNT_AT, BUILD_AT = 'FB\1', 44, 8, 36
local NO_BUILD = string.rep('\0', 8)

local function page_at(at)
  local head = redis.call('GETRANGE', KEYS[1], at, at + HEADER - 1)
  assert(#head == HEADER and head:sub(1, 3) == MAGIC)
  local hashes, bits, count = struct.unpack('>BI4I4', head, 4)
  local stop = at + HEADER + bits / 8
  assert(bits % 8 == 0 and redis.call('STRLEN', KEYS[1]) >= stop)
  return { at = at, stop = stop, hashes = hashes, bits = bits, count = count, build = head:sub(BUILD_AT + 1) }
end

local function count(page, keys)
  page.count = page.count + keys
  redis.call('SETRANGE', KEYS[1], page.at + COUNT_AT, struct.pack('>I4', page.count))
end

-- Each hash is 8 bytes. Writes nothing for a key that is in already, so that no one's copy of the
-- page is dropped.
local function insert(page, hashes)
  local start, keys, added = page.at + HEADER, math.floor(#hashes / 8), 0
  -- For enough keys, one read of the page costs less than a call for each bit.
  local copy = keys > 1 and page.bits / 8 <= keys * 4096 and redis.call('GETRANGE', KEYS[1], start, page.stop - 1)
  for key = 0, keys - 1 do
    local first, step = struct.unpack('>I4I4', hashes, 8 * key + 1)
    local new = 0
    for i = 0, page.hashes - 1 do
      local position, was = (first + i * step + i * i * i) % page.bits, 0
      if copy then
        was = bit.band(copy:byte((position - position % 8) / 8 + 1), bit.rshift(0x80, position % 8))
      elseif new == 0 then -- The other bits of a new key are set unread.
        was = redis.call('GETBIT', KEYS[1], start * 8 + position)
      end
      -- The 1 is text, since Redis 7.0 is slow to format a number.
      if was == 0 and redis.call('SETBIT', KEYS[1], start * 8 + position, '1') == 0 then
        new = 1
      end
    end
    added = added + new
  end
  if added > 0 then
    count(page, added)
  end
end

local steps = {}

-- During a rebuild the hashes also go into the draft, since the scan may be past their rows.
function steps.add(hashes)
  if redis.call('STRLEN', KEYS[1]) == 0 then
    return 1
  end
  local page = page_at(0)
  if page.bits > 0 then
    insert(page, hashes)
  end
  if page.build ~= NO_BUILD then
    local draft = page_at(page.stop)
    assert(draft.build == page.build)
    insert(draft, hashes)
  end
  return 1
end

-- Appends an empty draft with the given header. The old bits serve until the commit.
function steps.begin(build, head, lifetime)
  local readable, page = pcall(page_at, 0)
  local old = readable and redis.call('GETRANGE', KEYS[1], 0, page.stop - 1) or MAGIC .. string.rep('\0', HEADER - 3)
  local draft = head:sub(1, BUILD_AT) .. build .. string.rep('\0', struct.unpack('>I4', head, 5) / 8)
  redis.call('SET', KEYS[1], old:sub(1, BUILD_AT) .. build .. old:sub(HEADER + 1) .. draft, 'PX', lifetime)
  return 1
end

-- Refused if the draft is lost: the page was evicted, or another rebuild began.
function steps.commit(build, fresh, lifetime)
  if redis.call('GETRANGE', KEYS[1], BUILD_AT, HEADER - 1) ~= build then
    return 0
  end
  local draft = page_at(page_at(0).stop)
  local added = redis.call('GETRANGE', KEYS[1], draft.at + HEADER, draft.stop - 1)
  -- Version 0.1 appends its hashes instead.
  local appended = redis.call('GETRANGE', KEYS[1], draft.stop, -1)
  redis.call('SET', KEYS[1], fresh, 'PX', lifetime)
  local page, changed = page_at(0), 0
  for at in added:gmatch('()%Z') do
    local scanned = fresh:byte(HEADER + at)
    local merged = bit.bor(scanned, added:byte(at))
    if merged ~= scanned then
      redis.call('SETRANGE', KEYS[1], HEADER + at - 1, string.char(merged))
      changed = changed + 1
    end
  end
  -- A key that the scan found too changes no byte, and must not count twice.
  count(page, math.min(draft.count, changed))
  insert(page, appended)
  return 1
end

local done, result = pcall(steps[ARGV[1]], ARGV[2], ARGV[3], ARGV[4])
if done then
  return result
end
-- Redis is full, or the page is damaged. A missing page means "maybe", which is always safe.
redis.call('DEL', KEYS[1])
return 0
