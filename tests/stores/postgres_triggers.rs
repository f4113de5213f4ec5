//! A write never undoes a trigger's, and what a trigger has stored is no dead letter.

use coalescer::{RecordId, Update};
use futures::future::join_all;

use crate::{
    common::*,
    postgres::{text, with_schema},
    shared::open,
};

const MAPPING: &str = "[tables.t]\nkey = ['id']\non_missing = 'create'";

fn row(id: i32) -> RecordId {
    RecordId::new("t", id)
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn what_a_trigger_adds_to_another_row_of_the_table_stays() {
    for timing in ["AFTER", "BEFORE"] {
        let (postgres, session) = with_schema(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, parent int, n int DEFAULT 0, a int DEFAULT 0, z int DEFAULT 0);
             INSERT INTO t (id, parent) VALUES (1, NULL), (2, 1), (3, 1), (4, 1), (5, 1);
             CREATE FUNCTION roll_up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                 UPDATE t SET n = n + coalesce(new.n, 0) - coalesce(old.n, 0)
                 WHERE id = coalesce(new.parent, old.parent);
                 RETURN coalesce(new, old); END $$;
             CREATE TRIGGER roll_up {timing} INSERT OR UPDATE OR DELETE ON t
                 FOR EACH ROW EXECUTE FUNCTION roll_up()"
        ))
        .await;
        let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
        let batches = [
            (vec![incr(row(2), 10).incr("a", 1)], "11"),
            (vec![incr(row(3), 100), incr(row(4), 1000).incr("z", 1)], "1112"),
            (vec![Update::new(row(4)).delete(), incr(row(5), 5)], "118"),
            (vec![incr(row(6), 20).set("parent", 1)], "139"),
        ];
        for (children, total) in batches {
            coalescer.write_atomic([incr(row(1), 1)].into_iter().chain(children)).await.unwrap();
            assert_eq!(text(&session, "SELECT n FROM t WHERE id = 1").await, total, "{timing}");
        }
    }
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_row_that_a_trigger_puts_into_an_inheriting_table_is_stored_once() {
    let (postgres, session) = with_schema(
        "CREATE TABLE t (id int PRIMARY KEY, n int DEFAULT 0);
         CREATE TABLE heir (PRIMARY KEY (id)) INHERITS (t);
         CREATE FUNCTION route() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             INSERT INTO heir SELECT new.* WHERE new.id >= 0 ON CONFLICT DO NOTHING; RETURN NULL;
             EXCEPTION WHEN undefined_table THEN RETURN new; END $$;
         CREATE TRIGGER route BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION route()",
    )
    .await;
    let url = postgres.url();
    let instances = join_all([(); 2].map(|()| open(&url, MAPPING))).await;
    for start in (0..200).step_by(20) {
        let batch = || (start..start + 20).map(|id| incr(row(id), 1));
        let results = join_all(instances.iter().map(|it| it.0.write_batch(batch()))).await;
        assert_eq!(results.iter().flatten().find(|result| result.is_err()), None);
    }
    assert_eq!(text(&session, "SELECT (count(*), min(n), max(n)) FROM heir").await, "(200,2,2)");
    let dropped = instances[0].0.write(incr(row(-1), 1)).await.unwrap_err();
    assert!(dropped.to_string().contains("changed no row"), "{dropped}");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn an_update_that_a_trigger_finds_redundant_is_stored() {
    let (postgres, session) = with_schema(
        "CREATE TABLE t (id int PRIMARY KEY, n int, price numeric(6, 2));
         INSERT INTO t VALUES (1, 5, 1.5), (2, 5, 1.5);
         CREATE TRIGGER quiet BEFORE UPDATE ON t
             FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    )
    .await;
    let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
    let highest = |id, n| Update::new(row(id)).max("n", n).max("price", 1);
    coalescer.write_atomic([highest(1, 3), highest(2, 7)]).await.unwrap();
    assert_eq!(text(&session, "SELECT array_agg(n ORDER BY id) FROM t").await, "{5,7}");
}

#[test]
#[ignore = "needs PostgreSQL"]
async fn a_rule_sees_updates_of_different_columns() {
    let (postgres, session) = with_schema(
        "CREATE TABLE t (id int PRIMARY KEY, n int, a int); INSERT INTO t VALUES (1), (2);
         CREATE TABLE audit (id int);
         CREATE RULE noted AS ON UPDATE TO t DO ALSO INSERT INTO audit VALUES (new.id)",
    )
    .await;
    let (coalescer, _data) = open(&postgres.url(), MAPPING).await;
    coalescer.write_atomic([incr(row(1), 1), Update::new(row(2)).incr("a", 1)]).await.unwrap();
    assert_eq!(text(&session, "SELECT sum(id) FROM audit").await, "3");
}
