-- Every transition of one queue, each atomic. docs/stored-formats.md specifies the keys; shared.py, the requests.
--
-- A full Redis refuses a script whose first write could take memory. So only `put` begins with such a
-- write, and a full store can still be drained.

local queues, state, metas, payloads, delayed, leased, dead = unpack(KEYS, 1, 7)
local lanes = {[0] = KEYS[8], KEYS[9], KEYS[10]}
local request = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local reply, found = {batches = {}}, {}

local function load(id)
  local meta = redis.call('HGET', metas, id)
  return meta and cjson.decode(meta)
end

local function save(batch)
  redis.call('HSET', metas, batch.id, cjson.encode(batch))
end

local function waiting()
  return redis.call('ZCARD', lanes[0]) + redis.call('ZCARD', lanes[1]) + redis.call('ZCARD', lanes[2])
end

local function notify()
  redis.call('PUBLISH', queues, request.queue .. ' ' .. request.sender)
end

local function charge(batch, sign)
  redis.call('HINCRBY', state, batch.reason and 'dead_size' or 'size', sign * batch.size)
end

local function unlist(batch)
  for _, key in ipairs({lanes[batch.lane], delayed, leased, dead}) do
    redis.call('ZREM', key, batch.id)
  end
end

local function enlist(batch, delay)
  batch.token, batch.due = nil, nil
  redis.call('ZADD', batch.reason and dead or lanes[batch.lane], 0, batch.id)
  if delay > 0 and not batch.reason then
    redis.call('ZADD', delayed, now + delay, batch.id)
  end
  save(batch)
end

local function add(delay, reason)
  for number, batch in ipairs(request.batches) do
    if redis.call('HSETNX', payloads, batch.id, ARGV[number + 1]) == 1 then
      batch.expiries, batch.reason = 0, reason
      charge(batch, 1)
      enlist(batch, delay)
    end
  end
end

local function remove(batch)
  unlist(batch)
  redis.call('HDEL', metas, batch.id)
  redis.call('HDEL', payloads, batch.id)
  charge(batch, -1)
end

local function hold(batch)
  batch.token, batch.due = request.token, now + request.millis
  if batch.reason then
    redis.call('ZREM', leased, batch.id)
  else
    unlist(batch)
    redis.call('ZADD', leased, batch.due, batch.id)
  end
  save(batch)
  table.insert(reply.batches, batch)
end

local function is_held(batch)
  return batch.token and batch.due > now
end

-- Calls `settle` on each of the request's batches that its token still holds.
local function each_held(settle)
  for _, id in ipairs(request.ids) do
    local batch = load(id)
    if batch and batch.token == request.token then
      settle(batch)
    else
      reply.fenced = true
    end
  end
end

local function reclaim()
  for _, id in ipairs(redis.call('ZRANGEBYSCORE', leased, '-inf', now)) do
    local batch = load(id)
    unlist(batch)
    batch.expiries = batch.expiries + 1
    enlist(batch, 0)
  end
end

local function is_due(id)
  return tonumber(redis.call('ZSCORE', delayed, id) or 0) <= now
end

local function first_due(lane, from)
  local most = redis.call('ZCOUNT', delayed, '(' .. now, '+inf') + 1
  for _, id in ipairs(redis.call('ZRANGEBYLEX', lane, '[' .. from, '+', 'LIMIT', 0, most)) do
    if is_due(id) then
      return id
    end
  end
end

-- Lua compares text by the server's locale, so ids are compared by their digits alone.
local function is_before(id, other)
  return not other or id:sub(1, 20) < other:sub(1, 20)
end

local function choose()
  local best
  for lane = 0, 2 do
    local id = first_due(lanes[lane], request.since) or first_due(lanes[lane], '0')
    if id and not request.any_lane then
      return id
    elseif id and is_before(id, best) then
      best = id
    end
  end
  return best
end

local function heads()
  local lowest, oldest = 0, nil
  for lane = 0, 2 do
    local id = redis.call('ZRANGE', lanes[lane], 0, 0)[1]
    if id then
      lowest, oldest = lane, is_before(id, oldest) and id or oldest
    end
  end
  return lowest, oldest
end

local function soonest(key)
  return tonumber(redis.call('ZRANGE', key, 0, 0, 'WITHSCORES')[2] or math.huge)
end

local operations = {}

function operations.put()
  local was_empty = waiting() == 0
  add(0, request.reason)
  redis.call('HSETNX', queues, request.queue, request.about)
  if was_empty then
    notify()
  end
end

function operations.lease()
  reclaim()
  if request.ordered and redis.call('ZCARD', leased) > 0 then
    return
  end
  local id = choose()
  if not id then
    return
  end
  local first = load(id)
  local size, count = first.size, first.count
  hold(first)
  if first.expiries == 0 and size < request.most_bytes then
    local others = redis.call('ZRANGEBYLEX', lanes[first.lane], '(' .. id, '+', 'LIMIT', 0, request.reach)
    for _, other in ipairs(others) do
      local batch = load(other)
      if batch.tenant == first.tenant then
        size, count = size + batch.size, count + batch.count
        if size > request.most_bytes or count > request.most_items or batch.expiries > 0
            or batch.attempts ~= first.attempts or not is_due(other) then
          break
        end
        hold(batch)
      end
    end
  end
  for number, batch in ipairs(reply.batches) do
    found[number] = redis.call('HGET', payloads, batch.id)
  end
end

function operations.acknowledge()
  each_held(remove)
end

function operations.release()
  local reason
  each_held(function(batch) reason = batch.reason end)
  local replaced = #request.batches > 0 and not reply.fenced
  each_held(replaced and remove or function(batch)
    unlist(batch)
    batch.attempts, batch.expiries = request.attempts or batch.attempts, 0
    enlist(batch, request.millis)
  end)
  if replaced then
    add(request.millis, reason)
  end
  notify()
end

function operations.bury()
  each_held(function(batch)
    unlist(batch)
    charge(batch, -1)
    batch.reason, batch.attempts = request.reason, request.attempts
    charge(batch, 1)
    enlist(batch, 0)
  end)
end

function operations.tidy()
  local turn = tonumber(redis.call('HGET', state, 'tidy_after') or 0)
  if now < turn + request.overdue and turn <= now + request.millis then -- or the clock was set back
    return
  end
  redis.call('HDEL', state, 'tidy_after')
  redis.call('HSET', queues, request.queue, request.about)
  reclaim()
  local before = string.format('%014.0f000000', math.max(now - request.max_age, 0))
  local left = request.reach
  reply.expired, reply.discarded = 0, 0
  for lane = 0, 2 do
    for _, id in ipairs(redis.call('ZRANGEBYLEX', lanes[lane], '-', '(' .. before, 'LIMIT', 0, left)) do
      local batch = load(id)
      remove(batch)
      reply.expired, left = reply.expired + batch.count, left - 1
    end
  end
  for _, id in ipairs(redis.call('ZRANGEBYLEX', dead, '-', '+', 'LIMIT', 0, left)) do
    local is_over = tonumber(redis.call('HGET', state, 'dead_size')) > request.max_dead_bytes
    if not (is_over or is_before(id, before)) then
      break
    end
    local batch = load(id)
    if not is_held(batch) then
      remove(batch)
      reply.discarded, left = reply.discarded + batch.count, left - 1
    end
  end
  reply.more = left == 0
  if not reply.more then
    redis.call('HSET', state, 'tidy_after', now + request.millis)
  end
end

function operations.queues()
  local fields = redis.call('HGETALL', queues)
  reply.queues = {}
  for index = 1, #fields, 2 do
    reply.queues[fields[index]] = fields[index + 1]
  end
end

function operations.list()
  local page = redis.call('HSCAN', metas, request.cursor or 0, 'COUNT', request.reach)
  reply.cursor = page[1] ~= '0' and page[1] or nil
  for index = 2, #page[2], 2 do
    local batch = cjson.decode(page[2][index])
    batch.held = is_held(batch)
    table.insert(reply.batches, batch)
  end
end

function operations.read()
  reply.batches[1] = load(request.id) or nil
  found[1] = redis.call('HGET', payloads, request.id) or nil
end

function operations.take()
  reclaim()
  local batch = load(request.id)
  if not batch then
    return
  end
  local other = request.ordered and not batch.reason and redis.call('ZRANGE', leased, 0, 0)[1]
  reply.busy = is_held(batch) or (other and load(other).token ~= request.token)
  if not reply.busy then
    hold(batch)
  end
end

operations[request.operation]()

local due = soonest(leased)
reply.waiting, reply.size = waiting(), tonumber(redis.call('HGET', state, 'size') or 0)
reply.lowest, reply.oldest = heads()
if not (request.ordered and due < math.huge) then
  due = reply.waiting > redis.call('ZCARD', delayed) and now or math.min(due, soonest(delayed))
end
reply.due_in = due < math.huge and math.max(due - now, 0) or nil
reply.now = string.format('%s%06d000', time[1], time[2])
return {cjson.encode(reply), unpack(found)}
