//! What holds, periods and batches do on records that take any field.

use std::{sync::Arc, time::Duration};

use coalescer::{
    Ack, Builder, Coalescer, Decimal, Hold, Read, Receipt, Timestamp, Update, sink::Sink,
};
use futures::future::join_all;
use tempfile::TempDir;

use crate::{common::*, shared};

pub const LONG: Duration = Duration::from_secs(300);
const MONTHLY: &str = "[tables.records]\nreset = { fields = ['n'], every = 'month' }";

/// A store, and what its keys start with.
pub struct Place {
    url: String,
    sink: Option<Arc<dyn Sink>>,
    tag: &'static str,
}

fn hold(key: &str, id: &str, amount: i64, ttl: Duration) -> Update {
    incr(key, amount).at_most("n", 100).hold(id, ttl)
}

async fn told(coalescer: &Coalescer, update: Update) -> (Option<bool>, bool) {
    let receipt = coalescer.write(update).await.unwrap();
    (receipt.granted(), receipt.duplicate)
}

async fn held(coalescer: &Coalescer, key: &str) -> Option<i64> {
    coalescer.get_with(key, &Read::default().held()).await.unwrap()?.int("n")
}

pub fn are_granted(receipts: &[Receipt]) -> bool {
    receipts.iter().all(|it| it.granted() == Some(true))
}

impl Place {
    pub fn at(url: &str, tag: &'static str) -> Self {
        Self { url: url.into(), sink: None, tag }
    }

    #[cfg(feature = "sled")]
    pub fn of(sink: Arc<dyn Sink>) -> Self {
        Self { sink: Some(sink), ..Self::at("", "") }
    }

    async fn open(&self, toml: &str) -> (Coalescer, TempDir) {
        let (mut config, data) = shared::config(&self.url, toml);
        config.window = ms(100);
        let builder =
            self.sink.clone().into_iter().fold(Builder::from(config), Builder::shared_sink);
        (builder.open().await.unwrap(), data)
    }

    fn key(&self) -> String {
        shared::fresh(self.tag)
    }

    pub async fn every_scenario(&self, has_batches: bool) {
        self.resends_change_nothing_on_any_instance().await;
        tokio::join!(self.a_dead_owners_hold_is_undone(), self.local_answers_keep_holds());
        self.a_hold_goes_with_its_record().await;
        self.a_period_starts_anew_and_keeps_old_holds_out().await;
        if has_batches {
            self.batches_are_exact_on_three_instances().await;
            self.a_batch_comes_after_what_was_accepted_and_goes_whole().await;
        }
    }

    async fn resends_change_nothing_on_any_instance(&self) {
        let ((a, _a), (b, _b), key) = (self.open("").await, self.open("").await, &self.key());
        assert_eq!(told(&a, hold(key, "1", 70, LONG)).await, (Some(true), false));
        assert_eq!(told(&b, hold(key, "1", 70, LONG)).await, (Some(true), true));
        assert_eq!(told(&b, hold(key, "2", 70, LONG)).await, (Some(false), false));
        assert_eq!((count(&b, key).await, held(&b, key).await), (Some(70), Some(70)));
        assert_eq!(told(&b, incr(key, 30).settle("1")).await, (None, false));
        assert_eq!(told(&a, incr(key, 30).settle("1")).await, (None, true));
        assert_eq!(told(&a, hold(key, "1", 70, LONG)).await, (Some(true), true));
        assert_eq!((count(&a, key).await, held(&a, key).await), (Some(30), Some(0)));

        // It overtakes its hold, exceeds one, and is dropped unsettled.
        told(&a, incr(key, 5).settle("3")).await;
        assert_eq!(told(&b, hold(key, "3", 50, LONG)).await, (Some(true), true));
        let small = Hold::take(&a, "4", LONG, [incr(key, 1)]).await.unwrap();
        small.settle([incr(key, 200)]).await.unwrap();
        drop(Hold::take(&a, "5", LONG, [incr(key, 1)]).await.unwrap());
        until("it is released", async || count(&b, key).await == Some(235)).await;

        let (money, cents) = (&self.key(), |cents| Decimal::new(cents, 2));
        told(&a, Update::new(money).incr("spend", cents(1050)).hold("1", LONG)).await;
        told(&b, Update::new(money).incr("spend", cents(7)).settle("1")).await;
        assert_eq!(a.get(money).await.unwrap().unwrap().get("spend"), Some(&cents(7).into()));
    }

    async fn a_dead_owners_hold_is_undone(&self) {
        let ((a, _a), (b, _b), key, other) =
            (self.open("").await, self.open("").await, &self.key(), &self.key());
        told(&a, hold(other, "1", 100, ms(100))).await;
        outlast(ms(100)).await;
        assert_eq!(told(&b, incr(other, 100).at_most("n", 100)).await, (Some(true), false));

        told(&a, hold(key, "renewed", 7, ms(2000))).await;
        told(&b, hold(key, "renewed", 7, LONG)).await;
        told(&a, hold(key, "1", 90, ms(2000))).await;
        drop(a);
        until("it is undone", async || count(&b, key).await == Some(7)).await;
        told(&b, incr(key, 40).settle("1")).await;
        assert_eq!((count(&b, key).await, held(&b, key).await), (Some(47), Some(7)));
    }

    async fn a_hold_goes_with_its_record(&self) {
        let ((a, _a), key) = (self.open("").await, &self.key());
        told(&a, hold(key, "1", 70, LONG)).await;
        told(&a, Update::new(key).delete().incr("n", 3)).await;
        told(&a, incr(key, 4).settle("1")).await;
        assert_eq!(count(&a, key).await, Some(7));
    }

    async fn local_answers_keep_holds(&self) {
        let (toml, key, other) =
            ("answers = 'local'\n[tables.records]\nwindow = '1h'", &self.key(), &self.key());
        let ((a, _a), (reader, _reader)) = (self.open(toml).await, self.open("").await);
        assert_eq!(told(&a, hold(key, "1", 70, LONG)).await, (Some(true), false));
        assert_eq!(told(&a, hold(key, "2", 70, LONG)).await, (Some(false), false));
        assert_eq!(told(&a, incr(key, 20).settle("1")).await, (None, false));
        assert_eq!(told(&a, incr(key, 20).settle("1")).await, (None, true));
        assert_eq!(told(&a, hold(key, "1", 70, LONG)).await, (Some(true), true));
        assert_eq!(count(&a, key).await, Some(20));
        assert_eq!(a.stats().store_writes, 0);

        let both = [key, other].map(|key| hold(key, "2", 70, LONG));
        assert!(are_granted(&a.write_atomic(both).await.unwrap()));
        told(&a, hold(other, "short", 30, ms(1000))).await;
        a.shutdown(LONG).await.unwrap();
        // The store has not heard of the first.
        assert_eq!(told(&reader, Update::new(key).settle("1")).await, (None, false));
        until("the short one is undone", async || count(&reader, other).await == Some(70)).await;

        let (b, _b) = self.open(toml).await;
        assert_eq!(told(&b, hold(key, "3", 50, LONG)).await, (Some(false), false));
        told(&b, incr(key, 5).settle("2")).await;
        assert_eq!(told(&b, hold(key, "3", 50, LONG)).await, (Some(true), false));
        assert_eq!((count(&b, key).await, held(&b, key).await), (Some(75), Some(50)));
    }

    async fn a_period_starts_anew_and_keeps_old_holds_out(&self) {
        let ((a, _a), (plain, _plain), key) =
            (self.open(MONTHLY).await, self.open("").await, &self.key());
        let (stored, days) = (a.with_ack(Ack::Stored), |days: i64| {
            Timestamp::from_second(Timestamp::now().as_second() + days * 86_400).unwrap()
        });
        told(&stored, incr(key, 99).incr("total", 99).set("since", days(-40))).await;
        assert_eq!((count(&a, key).await, count(&plain, key).await), (Some(0), Some(99)));
        let writes = a.stats().store_writes;
        a.write_batch((0..50).map(|_| incr(key, 1).incr("total", 1))).await;
        a.flush().await.unwrap();
        assert_eq!((count(&plain, key).await, a.stats().store_writes), (Some(50), writes + 1));

        // Another instance begins the next period while a hold is open.
        assert_eq!(told(&a, hold(key, "1", 50, LONG).incr("total", 50)).await, (Some(true), false));
        told(&plain.with_ack(Ack::Stored), Update::new(key).set("n", 3).set("since", days(40)))
            .await;
        told(&a, incr(key, 20).incr("total", 20).settle("1")).await;
        told(&stored, incr(key, 1).incr("total", 1)).await;
        let record = plain.get(key).await.unwrap().unwrap();
        assert_eq!((record.int("n"), record.int("total")), (Some(3), Some(170)));
        let (local, _local) = self.open(&format!("answers = 'local'\n{MONTHLY}")).await;
        for (caller, spent) in [(&a, 43), (&local, 83)] {
            told(caller, incr(key, 40).at_most("n", 100)).await;
            caller.flush().await.unwrap();
            assert_eq!(count(&plain, key).await, Some(spent));
        }
    }

    async fn batches_are_exact_on_three_instances(&self) {
        let (instances, team) = (join_all([""; 3].map(|it| self.open(it))).await, &self.key());
        let keys = [(); 5].map(|()| self.key());
        let call = async |number: usize| {
            let (key, id) = (&keys[number % 5], number.to_string());
            let [first, second] = [number % 3, number / 3 % 3].map(|it| &instances[it].0);
            let holds = [incr(key, 2).at_most("n", 30), incr(team, 2).at_most("n", 100)];
            let receipts = first.write_atomic(holds.map(|it| it.hold(&id, LONG))).await.unwrap();
            assert_eq!(receipts[0].granted(), receipts[1].granted());
            are_granted(&receipts).then_some((key, id, [first, second]))
        };
        let granted = Vec::from_iter(join_all((0..150).map(call)).await.into_iter().flatten());
        assert_eq!((granted.len(), count(&instances[0].0, team).await), (50, Some(100)));
        assert!(instances.iter().map(|it| it.0.stats().store_writes).sum::<u64>() < 75);
        let settles = granted.iter().flat_map(|(key, id, both)| {
            both.map(|it| it.write_atomic([key, team].map(|key| incr(key, 1).settle(id))))
        });
        join_all(settles).await.into_iter().for_each(|it| _ = it.unwrap());
        let spent = join_all(keys.iter().map(|key| count(&instances[1].0, key))).await;
        assert_eq!(
            (spent.into_iter().flatten().sum::<i64>(), count(&instances[2].0, team).await),
            (50, Some(50))
        );
    }

    async fn a_batch_comes_after_what_was_accepted_and_goes_whole(&self) {
        let ((a, _a), key, team, log) =
            (self.open("").await, &self.key(), &self.key(), &self.key());
        let batch = |id: &str| {
            [incr(log, 1).id(id), incr(key, 1).returning(), incr(team, 1).at_most("n", 5)]
        };
        told(&a, incr(team, 4)).await;
        let receipts = a.write_atomic(batch("1")).await.unwrap();
        assert_eq!((receipts[1].value("n"), receipts[2].granted()), (Some(&1.into()), Some(true)));
        assert!(a.write_atomic(batch("1")).await.unwrap().iter().all(|it| it.duplicate));
        let receipts = a.write_atomic(batch("2")).await.unwrap();
        let told = receipts.iter().map(|it| (it.granted(), it.failed_limit().is_some()));
        assert_eq!(
            Vec::from_iter(told),
            [(Some(false), false), (Some(false), false), (Some(false), true)]
        );
        assert_eq!((count(&a, log).await, count(&a, key).await), (Some(1), Some(1)));

        let twice = |most| a.write_atomic([incr(key, 1), incr(key, 1).at_most("n", most)]);
        assert_eq!(
            [twice(2).await.unwrap()[1].granted(), twice(3).await.unwrap()[1].granted()],
            [Some(false), Some(true)]
        );
        let bad = a.write_atomic([incr(key, 1).at_most("n", 9), Update::new(log).append("n", [1])]);
        let (bad, good) = tokio::join!(bad, twice(9));
        assert_eq!(
            (bad.unwrap_err().kind(), good.unwrap()[1].granted()),
            (coalescer::ErrorKind::Rejected, Some(true))
        );
        assert!(a.dead_letters(0, 9)[0].to_json().contains(r#""batch":[{"table":"records""#));
        assert_eq!(count(&a, key).await, Some(5));
    }
}
