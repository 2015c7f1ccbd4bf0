-- One format of the schema, created in one transaction with the search path set to it.
-- docs/stored-formats.md specifies the tables; shared.py, the requests. Any change here is a new version.
--
-- No deadlock can arise: a request waits only for its first lock and for a tally, and skips other locked rows.

CREATE TABLE format (version integer PRIMARY KEY);

CREATE TABLE queues (
    id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name text NOT NULL UNIQUE,
    about text NOT NULL,
    tidy_after timestamptz NOT NULL DEFAULT 'epoch'
);

CREATE TABLE batches (
    id text COLLATE "C" PRIMARY KEY,
    -- Ordering by a column of its own keeps the planner from scanning the primary key for a lane's head.
    place text COLLATE "C" GENERATED ALWAYS AS (left(id, 31)) STORED,
    queue integer NOT NULL,
    state text NOT NULL CHECK (state IN ('waiting', 'leased', 'dead')),
    lane smallint NOT NULL,
    count integer NOT NULL,
    size integer NOT NULL,
    attempts integer NOT NULL,
    expiries integer NOT NULL DEFAULT 0,
    due timestamptz NOT NULL,
    token text,
    tenant text NOT NULL,
    reason text,
    payload bytea NOT NULL
) WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0,
        toast.autovacuum_vacuum_scale_factor = 0.01, toast.autovacuum_vacuum_cost_delay = 0,
        -- Truncating takes a lock that would stall the fleet.
        vacuum_truncate = false, toast.vacuum_truncate = false);
ALTER TABLE batches ALTER payload SET STORAGE EXTERNAL;
CREATE INDEX waiting ON batches (queue, lane, place) WHERE state = 'waiting';
CREATE INDEX leased ON batches (queue, due) WHERE state = 'leased';
CREATE INDEX dead ON batches (queue, place) WHERE state = 'dead';

-- A queue's totals are the sums over its slots, so that connections seldom wait for each other's commits.
CREATE TABLE tallies (
    queue integer,
    slot integer,
    waiting bigint NOT NULL,
    size bigint NOT NULL,
    dead_size bigint NOT NULL,
    PRIMARY KEY (queue, slot)
) WITH (fillfactor = 20);

CREATE FUNCTION tally() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    INSERT INTO tallies AS t
    SELECT coalesce(NEW.queue, OLD.queue), pg_backend_pid() % 32,
           coalesce(sum(sign) FILTER (WHERE state = 'waiting'), 0),
           coalesce(sum(sign * size) FILTER (WHERE state <> 'dead'), 0),
           coalesce(sum(sign * size) FILTER (WHERE state = 'dead'), 0)
    FROM (VALUES (1, NEW.state, NEW.size), (-1, OLD.state, OLD.size)) AS change (sign, state, size)
    ON CONFLICT (queue, slot) DO UPDATE
    SET waiting = t.waiting + excluded.waiting, size = t.size + excluded.size,
        dead_size = t.dead_size + excluded.dead_size;
    RETURN NULL;
END $$;
CREATE TRIGGER tally AFTER INSERT OR UPDATE OF state OR DELETE ON batches FOR EACH ROW EXECUTE FUNCTION tally();

CREATE FUNCTION meta(b batches) RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_build_object(
        'id', b.id, 'lane', b.lane, 'count', b.count, 'size', b.size, 'attempts', b.attempts,
        'expiries', b.expiries, 'tenant', b.tenant, 'reason', b.reason,
        'held', b.token IS NOT NULL AND b.due > now())
$$;

CREATE FUNCTION add(q integer, request jsonb, payloads bytea[], due_at timestamptz, why text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO batches (id, queue, state, lane, count, size, attempts, due, tenant, reason, payload)
    SELECT b->>'id', q, CASE WHEN why IS NULL THEN 'waiting' ELSE 'dead' END, (b->'lane')::integer,
           (b->'count')::integer, (b->'size')::integer, (b->'attempts')::integer, due_at, b->>'tenant', why,
           payloads[number]
    FROM jsonb_array_elements(request->'batches') WITH ORDINALITY AS given (b, number)
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION reclaim(q integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE batches SET state = 'waiting', token = NULL, expiries = expiries + 1
    WHERE id = ANY (ARRAY(
        SELECT id FROM batches WHERE queue = q AND state = 'leased' AND due <= now() FOR UPDATE SKIP LOCKED));
END $$;

CREATE FUNCTION choose(q integer, request jsonb, horizon timestamptz) RETURNS batches LANGUAGE plpgsql AS $$
DECLARE
    head batches;
    best batches;
    start text;
BEGIN
    FOR number IN 0..2 LOOP
        FOR start IN SELECT DISTINCT unnest(ARRAY[request->>'since', '0']) ORDER BY 1 DESC LOOP
            SELECT * INTO head FROM batches
            WHERE queue = q AND lane = number AND state = 'waiting' AND place >= start AND due <= horizon
            ORDER BY place LIMIT 1 FOR UPDATE SKIP LOCKED;
            EXIT WHEN head.id IS NOT NULL;
        END LOOP;
        IF head.id IS NOT NULL AND (best.id IS NULL OR head.place < best.place) THEN
            best := head;
            EXIT WHEN NOT (request->'any_lane')::boolean;
        END IF;
    END LOOP;
    RETURN best;
END $$;

-- The ids of the batches to lease together.
CREATE FUNCTION gather(q integer, request jsonb) RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    horizon timestamptz := CASE WHEN (request->'early')::boolean THEN 'infinity' ELSE now() END;
    head batches := choose(q, request, horizon);
    other record;
    ids text[] := array_remove(ARRAY[head.id], NULL);
BEGIN
    IF head.expiries = 0 AND head.size < (request->'most_bytes')::bigint THEN
        FOR other IN
            SELECT id, size, count, attempts, expiries, due, tenant FROM batches
            WHERE queue = q AND lane = head.lane AND state = 'waiting' AND place > head.place
            ORDER BY place LIMIT (request->'reach')::integer
        LOOP
            CONTINUE WHEN other.tenant <> head.tenant;
            head.size := head.size + other.size;
            head.count := head.count + other.count;
            EXIT WHEN head.size > (request->'most_bytes')::bigint OR head.count > (request->'most_items')::bigint
                OR other.expiries > 0 OR other.attempts <> head.attempts OR other.due > horizon;
            PERFORM FROM batches WHERE id = other.id AND token IS NULL AND reason IS NULL FOR UPDATE SKIP LOCKED;
            EXIT WHEN NOT FOUND;
            ids := ids || other.id;
        END LOOP;
    END IF;
    RETURN ids;
END $$;

CREATE FUNCTION tidy(q integer, request jsonb, next_turn timestamptz) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    oldest_kept text := to_char(
        greatest(extract(epoch FROM now())::numeric * 1000 - (request->'max_age')::numeric, 0) * 1000000,
        'FM00000000000000000000');
    allowance integer := (request->'reach')::integer;
    excess bigint;
    expired bigint := 0;
    discarded bigint := 0;
    ids text[] := '{}';
    b record;
BEGIN
    PERFORM FROM queues
    WHERE id = q AND (tidy_after + (request->'overdue')::integer * interval '1 ms' <= now()
                      OR tidy_after > next_turn + interval '1 minute') -- the clock was set back
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN '{}';
    END IF;
    PERFORM reclaim(q);
    FOR b IN
        SELECT id, count FROM batches
        WHERE queue = q AND lane IN (0, 1, 2) AND state = 'waiting' AND place < oldest_kept
        LIMIT allowance FOR UPDATE SKIP LOCKED
    LOOP
        ids := ids || b.id;
        expired := expired + b.count;
    END LOOP;
    SELECT sum(dead_size) - (request->'max_dead_bytes')::bigint INTO excess FROM tallies WHERE queue = q;
    FOR b IN
        SELECT id, count, size, place FROM batches
        WHERE queue = q AND state = 'dead' AND (token IS NULL OR due <= now())
        ORDER BY place LIMIT allowance - cardinality(ids) FOR UPDATE SKIP LOCKED
    LOOP
        EXIT WHEN excess <= 0 AND b.place >= oldest_kept;
        ids := ids || b.id;
        discarded := discarded + b.count;
        excess := excess - b.size;
    END LOOP;
    DELETE FROM batches WHERE id = ANY (ids);
    UPDATE queues
    SET about = request->>'about', tidy_after = CASE WHEN cardinality(ids) < allowance THEN next_turn ELSE 'epoch' END
    WHERE id = q;
    RETURN jsonb_build_object('expired', expired, 'discarded', discarded, 'more', cardinality(ids) = allowance);
END $$;

CREATE FUNCTION summary(q integer, ordered boolean) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    totals record;
    heads record;
    next_due timestamptz := (SELECT due FROM batches WHERE queue = q AND state = 'leased' ORDER BY due LIMIT 1);
    is_barred boolean := ordered AND next_due IS NOT NULL;
    b record;
BEGIN
    SELECT coalesce(sum(waiting), 0) AS waiting, coalesce(sum(size), 0) AS size INTO totals
    FROM tallies WHERE queue = q;
    SELECT coalesce(max(head.lane), 0) AS lowest, min(head.place) AS oldest INTO heads
    FROM unnest(ARRAY[0, 1, 2]) AS number, LATERAL (
        SELECT lane, place FROM batches WHERE queue = q AND lane = number AND state = 'waiting'
        ORDER BY place LIMIT 1) AS head
    WHERE totals.waiting > 0;
    IF totals.waiting > 0 AND NOT is_barred THEN
        FOR b IN SELECT due FROM batches WHERE queue = q AND state = 'waiting' ORDER BY lane, place LOOP
            next_due := least(next_due, b.due);
            EXIT WHEN next_due <= clock_timestamp();
        END LOOP;
    END IF;
    RETURN jsonb_build_object(
        'waiting', totals.waiting, 'size', totals.size, 'lowest', heads.lowest, 'oldest', heads.oldest,
        'due_in', extract(epoch FROM next_due - clock_timestamp()) * 1000,
        'now', (extract(epoch FROM clock_timestamp())::numeric * 1000000)::bigint || '000');
END $$;

-- The table swings between empty and huge faster than its statistics follow, so plans are held to the indexes.
CREATE FUNCTION perform(request jsonb, payloads bytea[], OUT reply jsonb, OUT data bytea) LANGUAGE plpgsql
SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off
SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    operation text := request->>'operation';
    ordered boolean := (request->'ordered')::boolean;
    due_at timestamptz := now() + (request->'millis')::float8 * interval '1 ms';
    holder text := request->>'token';
    q integer := (SELECT id FROM queues WHERE name = request->>'queue');
    ids text[];
    why text;
    one batches;
BEGIN
    -- Losing any other commit can only repeat a delivery.
    IF operation <> 'put' THEN
        PERFORM set_config('synchronous_commit', 'off', true);
    ELSIF current_setting('synchronous_commit') = 'off' THEN
        PERFORM set_config('synchronous_commit', 'on', true);
    END IF;
    IF q IS NULL AND request ? 'about' THEN
        INSERT INTO queues (name, about) VALUES (request->>'queue', request->>'about') ON CONFLICT DO NOTHING;
        q := (SELECT id FROM queues WHERE name = request->>'queue');
    END IF;
    reply := '{"batches": []}';
    IF request ? 'ids' THEN
        SELECT coalesce(array_agg(id), '{}'), min(reason) INTO ids, why FROM (
            SELECT id, reason FROM batches
            WHERE id = ANY (ARRAY(SELECT jsonb_array_elements_text(request->'ids'))) AND token = holder
            FOR UPDATE) AS held;
        reply := reply || jsonb_build_object('fenced', cardinality(ids) < jsonb_array_length(request->'ids'));
    ELSIF operation IN ('lease', 'take') THEN
        IF ordered THEN
            PERFORM pg_advisory_xact_lock('queues'::regclass::oid::integer, q);
        END IF;
        PERFORM reclaim(q);
        ordered := ordered AND EXISTS (
            SELECT FROM batches WHERE queue = q AND state = 'leased' AND token <> holder);
    END IF;

    CASE operation
    WHEN 'put' THEN
        PERFORM add(q, request, payloads, 'epoch', request->>'reason');
    WHEN 'lease' THEN
        IF NOT ordered THEN
            ids := gather(q, request);
        END IF;
    WHEN 'take' THEN
        SELECT * INTO one FROM batches WHERE id = request->>'id' FOR UPDATE SKIP LOCKED;
        IF FOUND AND (one.token IS NULL OR one.due <= now()) AND (one.state = 'dead' OR NOT ordered) THEN
            ids := ARRAY[one.id];
        ELSE
            reply := reply || jsonb_build_object('busy', EXISTS (SELECT FROM batches WHERE id = request->>'id'));
        END IF;
    WHEN 'acknowledge' THEN
        DELETE FROM batches WHERE id = ANY (ids);
    WHEN 'release' THEN
        IF cardinality(payloads) > 0 AND NOT (reply->'fenced')::boolean THEN
            DELETE FROM batches WHERE id = ANY (ids);
            PERFORM add(q, request, payloads, due_at, why);
        ELSE
            UPDATE batches
            SET state = replace(state, 'leased', 'waiting'), token = NULL, due = due_at, expiries = 0,
                attempts = coalesce((request->'attempts')::integer, attempts)
            WHERE id = ANY (ids);
        END IF;
    WHEN 'bury' THEN
        UPDATE batches
        SET state = 'dead', token = NULL, reason = request->>'reason', attempts = (request->'attempts')::integer
        WHERE id = ANY (ids);
    WHEN 'tidy' THEN
        reply := reply || tidy(q, request, due_at);
    WHEN 'queues' THEN
        SELECT jsonb_build_object('queues', coalesce(jsonb_object_agg(name, about), '{}')) INTO reply FROM queues;
    WHEN 'list' THEN
        SELECT jsonb_build_object('batches', coalesce(jsonb_agg(meta), '[]'), 'cursor', max(id)) INTO reply FROM (
            SELECT id, meta(b) FROM batches AS b WHERE queue = q AND id > coalesce(request->>'cursor', '')
            ORDER BY id LIMIT (request->'reach')::integer) AS page;
    WHEN 'read' THEN
        SELECT jsonb_build_object('batches', coalesce(jsonb_agg(meta(b)), '[]')), string_agg(payload, '')
        INTO reply, data FROM batches AS b WHERE id = request->>'id';
    END CASE;

    IF operation IN ('lease', 'take') AND cardinality(ids) > 0 THEN
        UPDATE batches SET state = replace(state, 'waiting', 'leased'), token = holder, due = due_at
        WHERE id = ANY (ids);
        SELECT jsonb_build_object('batches', jsonb_agg(meta(b))), string_agg(payload, '') FILTER (WHERE operation = 'lease')
        INTO reply, data FROM unnest(ids) AS wanted, LATERAL (SELECT * FROM batches WHERE id = wanted LIMIT 1) AS b;
    END IF;
    reply := reply || summary(q, (request->'ordered')::boolean);
    IF operation = 'release' OR (operation = 'put' AND (reply->'waiting')::bigint = 1) THEN
        PERFORM pg_notify(current_schema, concat(request->>'queue', ' ', request->>'sender'));
    END IF;
END $$;
