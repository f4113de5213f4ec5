//! The Python package on a real schema. `.ci/python` installs it.

use std::process::Command;

use crate::common::servers::Postgres;

#[test]
#[ignore = "needs PostgreSQL and the Python package"]
async fn the_gateway_example_holds_its_budgets() {
    let postgres = Postgres::start(&[]);
    let session = postgres.session().await;
    session.batch_execute(include_str!("../../examples/gateway.sql")).await.unwrap();
    let run =
        Command::new("python3").args(["examples/python/gateway.py", &postgres.url()]).output();
    let run = run.unwrap();
    let expected = "guess: 0 served, then stopped by an unknown key\n\
                    trial: 32 served, then stopped by the key's budget\n\
                    unlimited: 300 served, then stopped by the team's budget\n";
    assert_eq!(String::from_utf8_lossy(&run.stdout), expected, "{run:?}");
    let spend = session.query_one("SELECT spend::text FROM teams", &[]).await.unwrap();
    assert_eq!(spend.get::<_, &str>(0), "99.60");
}
