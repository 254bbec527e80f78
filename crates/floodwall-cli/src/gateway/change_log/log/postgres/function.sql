-- The facts of one written function, whose `name` and `schemas` the enclosing query gives.
-- The name may also be `(operator)@>`, `(cast)mood`, or `(implied)` for those that need no sign.
WITH RECURSIVE named AS MATERIALIZED (
    SELECT oid, xmin, proname, prokind, provolatile FROM pg_proc
    WHERE proname = name AND pronamespace = ANY (schemas)),
target AS MATERIALIZED (
    SELECT oid, typarray FROM pg_type
    WHERE starts_with(name, '(cast)') AND typname = substr(name, 7)::name AND oid >= 16384),
-- Each step has the functions that the one before calls, and all that were found so far.
called (oids, seen) AS (
    SELECT oids, oids FROM (SELECT ARRAY(
        SELECT oid FROM named
        UNION ALL
        SELECT oprcode::oid FROM pg_operator WHERE starts_with(name, '(') AND oid >= 16384 AND CASE
            WHEN name = '(implied)' THEN oprname = ANY ('{=,<>,<,<=,>,>=,~,!~,~~,!~~,~~*,!~~*}')
            ELSE starts_with(name, '(operator)') AND strpos(name, oprname) > 0 END
        UNION ALL
        SELECT castfunc FROM pg_cast WHERE starts_with(name, '(') AND oid >= 16384 AND CASE
            WHEN name = '(implied)' THEN castcontext = 'i'
            WHEN EXISTS (SELECT FROM target)
                THEN casttarget = ANY (ARRAY(SELECT unnest(ARRAY[oid, typarray]) FROM target))
            -- A built-in type has several names.
            ELSE starts_with(name, '(cast)') AND casttarget < 16384 END) AS oids OFFSET 0) first
    UNION ALL
    SELECT next, seen || next FROM (SELECT seen, ARRAY(
        SELECT DISTINCT callee FROM (SELECT unnest(ARRAY(
            SELECT coalesce((SELECT oprcode::oid FROM pg_operator
                WHERE refclassid = 'pg_operator'::regclass AND oid = refobjid), refobjid)
            FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid
                AND refclassid IN ('pg_proc'::regclass, 'pg_operator'::regclass)
            -- A body in a string has no recorded dependencies.
            UNION ALL
            SELECT oid FROM pg_proc WHERE oid >= 16384 AND proname = ANY (ARRAY(
                SELECT unnest(ARRAY[word[1], lower(word[1])])::name
                FROM regexp_matches(p.prosrc, '(\w+)"?\s*\(', 'g') word))
            UNION ALL
            SELECT oprcode::oid FROM pg_operator
            WHERE oid >= 16384 AND strpos(p.prosrc, oprname) > 0
            UNION ALL
            SELECT castfunc FROM pg_cast WHERE oid >= 16384 AND p.prosrc ~* '::|\mcast\M'
                AND (casttarget < 16384 OR strpos(lower(p.prosrc),
                    (SELECT lower(typname) FROM pg_type WHERE oid = casttarget)) > 0))) AS callee
            FROM pg_proc p WHERE p.oid = ANY (oids) AND p.oid >= 16384 AND NOT EXISTS (
                SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid
                    AND deptype = 'e' OFFSET 0)) callees
        WHERE callee <> ALL (seen)) AS next
        -- The planner would count on ten rows a step, and might then compile the query.
        FROM (SELECT * FROM called WHERE oids <> '{}' LIMIT 1) latest OFFSET 0) step),
-- An extension's functions are taken to be what they are declared.
own AS MATERIALIZED (
    SELECT oid, xmin, prosrc FROM pg_proc p
    WHERE oid = ANY (ARRAY(SELECT unnest(oids) FROM called)) AND oid >= 16384 AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid
            AND deptype = 'e' OFFSET 0))
SELECT json_build_object(
    'revision', concat(
        ARRAY(SELECT concat(oid, ':', xmin) FROM named
            UNION ALL SELECT concat(oid, ':', xmin) FROM own ORDER BY 1),
        ARRAY(SELECT xmin FROM pg_enum WHERE enumtypid = ANY (ARRAY(SELECT oid FROM target))
            ORDER BY oid)),
    'is_opaque', EXISTS (SELECT FROM named p WHERE CASE
        WHEN p.oid < 16384 THEN proname ~ ('_to_xml|^ts_(stat|rewrite)$|^lo(_|read$)'
            || '|^(curr|next|last|set)val$|_privilege$|_description$|^to_reg|^pg_(get|stat'
            || '|read|ls|sequence|relation|total|table|indexes|database|partition|logical|has)_')
        WHEN prokind = 'a' THEN EXISTS (
            SELECT FROM pg_aggregate JOIN pg_proc step ON step.oid = ANY (ARRAY[aggtransfn,
                aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[])
            WHERE aggfnoid = p.oid AND step.oid >= 16384 AND step.provolatile <> 'i')
        ELSE provolatile <> 'i' END)
    -- The server does not check that a function which is declared immutable reads no table.
    OR EXISTS (SELECT FROM own p WHERE prosrc ~* '\mexecute\M'
        OR EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid
            AND refclassid = 'pg_class'::regclass OFFSET 0)
        OR EXISTS (SELECT FROM pg_class
            WHERE oid >= 16384 AND relkind IN ('r', 'p', 'v', 'm', 'f') AND relname = ANY (ARRAY(
                SELECT unnest(ARRAY[word[1], word[2], lower(word[2])])::name
                FROM regexp_matches(substring(prosrc FROM '(?i)\m(?:from|table)\M.*'),
                    '(?:\m(?:from|join|table|only)\M|[,.])[\s(]*(?:"([^"]+)"|(?!only\M)(\w+))', 'gi') word))
            OFFSET 0)))
