"""The Lua that runs inside Redis. KEYS[1] is a shard's base; see layout.py for what lies under it.

A server that is out of memory lets a script finish once it has begun to write. So the scripts that a purge
needs begin by removing something, and PUT begins with its SET.
"""

_COMMON = """
local base, call = KEYS[1], redis.call
local removed = {}  -- key, layer and parent of each entry that went

local function has_all(labels, terms)
    for term in terms:gmatch('%S+') do
        if not labels:find(' ' .. term .. ' ', 1, true) then return false end
    end
    return true
end

local function labels_of(key)
    local name = base .. 'e:' .. key
    local header = redis.pcall('GETRANGE', name, 0, 27)
    if header == '' then return nil end
    local length = type(header) == 'string' and header:sub(21):match('^%d%d%d%d%d%d%d%d$')
    local pinned = (call('HGET', base .. 'sizes', key) or ''):match('^%d+ (%d)')
        or (call('PTTL', name) < 0 and '1' or '0')
    return length and call('GETRANGE', name, 28, 27 + length) .. 'p:' .. pinned .. ' ' or ''
end

local function account(owner, layer, pinned, count, size)
    for _, whose in ipairs({'', owner}) do
        local usage = base .. 'usage:' .. whose
        if call('HINCRBY', usage, 'entries ' .. layer, count) <= 0 then
            call('HDEL', usage, 'entries ' .. layer, 'bytes ' .. layer, 'pinned ' .. layer)
        else
            call('HINCRBY', usage, 'bytes ' .. layer, size)
            if pinned == '1' then call('HINCRBY', usage, 'pinned ' .. layer, size) end
        end
    end
end

local function forget(key)
    local row = call('HGET', base .. 'sizes', key)
    if not row then return nil, '' end
    local size, pinned, layer, owner, parent = row:match('^(%d+) (%d) (%S*) (%S+) (.*)$')
    call('HDEL', base .. 'sizes', key)
    call('ZREM', base .. 'lru::' .. layer, key)
    call('ZREM', base .. 'lru:' .. owner .. ':' .. layer, key)
    account(owner, layer, pinned, -1, '-' .. size)
    return layer, parent
end

local function remove(key, labels)
    call('UNLINK', base .. 'e:' .. key)
    call('ZREM', base .. 'expiry', key)
    local layer, parent = forget(key)
    layer = layer or (labels and (labels:match('^ l:(%S*) ') or ''))
    if layer then table.insert(removed, {key, layer, parent, labels and 1 or 0}) end
end
"""

# Takes ten arguments per entry. Replies 1 if written, 0 if purged, and -1 if `stamp` is outdated.
PUT = (
    _COMMON
    + """
local replies = {}
for i = 1, #ARGV, 10 do
    local key, value, since, stamp, life, keep_until, used_at, row, layer, owner = unpack(ARGV, i, i + 9)
    local name, reply = base .. 'e:' .. key, 1
    if stamp ~= '' and call('GETRANGE', name, 0, 27) ~= stamp then reply = -1 end
    local purges = reply == 1 and call('ZRANGEBYSCORE', base .. 'purges', '(' .. since, '+inf') or {}
    local size, pinned = row:match('^(%d+) (%d)')
    for _, purge in ipairs(purges) do
        local labels = value:sub(29, 28 + value:sub(21, 28)) .. 'p:' .. pinned .. ' '
        if has_all(labels, purge:sub(2)) then reply = 0 break end
    end
    if reply == 1 then
        if life == '' then call('SET', name, value) else call('SET', name, value, 'PX', life) end
        forget(key)
        call('HSET', base .. 'sizes', key, row)
        call('ZADD', base .. 'expiry', keep_until, key)
        call('ZADD', base .. 'lru::' .. layer, used_at, key)
        call('ZADD', base .. 'lru:' .. owner .. ':' .. layer, used_at, key)
        account(owner, layer, pinned, 1, size)
    end
    table.insert(replies, reply)
end
return replies
"""
)

# Removes those of the keys that have all the terms.
REMOVE = (
    _COMMON
    + """
for i = 2, #ARGV do
    local labels = labels_of(ARGV[i])
    if ARGV[1] == '' or (labels and has_all(labels, ARGV[1])) then remove(ARGV[i], labels) end
end
return removed
"""
)

# Reclaims what expired before ARGV[1], then gives the usage of the owner ARGV[2].
USAGE = (
    _COMMON
    + """
for _, key in ipairs(call('ZRANGEBYSCORE', base .. 'expiry', '-inf', ARGV[1], 'LIMIT', 0, 500)) do
    remove(key)
end
local usage = base .. 'usage:' .. ARGV[2]
-- If the server has evicted some of the bookkeeping, the sums follow what is left of it.
for _, field in ipairs(call('HKEYS', usage)) do
    local layer = field:match('^entries (.*)')
    local counted = layer and tonumber(call('HGET', usage, field))
    local listed = layer and call('ZCARD', base .. 'lru:' .. ARGV[2] .. ':' .. layer)
    if listed == 0 then
        call('HDEL', usage, field, 'bytes ' .. layer, 'pinned ' .. layer)
    elseif listed ~= counted then
        local size = (call('HGET', usage, 'bytes ' .. layer) or 0) * listed / counted
        call('HSET', usage, field, listed, 'bytes ' .. layer, string.format('%.0f', size))
    end
end
return {removed, call('HGETALL', usage)}
"""
)

# The keys in the list ARGV[1] that were used longest ago, each with that time and its size.
OLDEST = """
local list, rows = KEYS[1] .. ARGV[1], {}
local found = redis.call('ZRANGEBYSCORE', list, '-inf', '(+inf', 'WITHSCORES', 'LIMIT', 0, ARGV[2])
for i = 1, #found, 2 do
    local row = redis.call('HGET', KEYS[1] .. 'sizes', found[i])
    if not row then redis.call('ZREM', list, found[i]) end
    table.insert(rows, {found[i + 1], found[i], row and row:match('^%d+') or '0'})
end
return rows
"""

# Forgets purges before ARGV[1], and adds pairs of a time and a purge.
ADD_TOMBSTONES = """
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', ARGV[1])
for i = 2, #ARGV, 2 do redis.call('ZADD', KEYS[1], 'GT', ARGV[i], ARGV[i + 1]) end
"""

# Drops old batches except the newest, which is the cursor of every process that has kept up.
PUBLISH = """
redis.call('XTRIM', KEYS[1], 'MAXLEN', '~', 20000)
local id = redis.call('XADD', KEYS[1], '*', 'batch', ARGV[1])
local horizon = string.format('%.0f', id:match('^%d+') - ARGV[2])
local old = redis.call('XREVRANGE', KEYS[1], horizon, '-', 'COUNT', 1)[1]
if old then redis.call('XTRIM', KEYS[1], 'MINID', old[1]) end
return id
"""

LEASE = """
local holder = redis.call('GET', KEYS[1])
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""

RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"

COUNT = "for i = 1, #ARGV, 2 do redis.call('HINCRBYFLOAT', KEYS[1], ARGV[i], ARGV[i + 1]) end"

# Replaces the field ARGV[1] with ARGV[3], if its SHA-1 is still ARGV[2]. It deletes first; see above.
SWAP = """
if redis.sha1hex(redis.call('HGET', KEYS[1], ARGV[1]) or '') ~= ARGV[2] then return 0 end
redis.call('HDEL', KEYS[1], ARGV[1])
if ARGV[3] ~= '' then redis.call('HSET', KEYS[1], ARGV[1], ARGV[3]) end
return 1
"""
