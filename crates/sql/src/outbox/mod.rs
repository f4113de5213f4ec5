//! The outbox and the declared counters, once for all SQL stores. A store only runs statements.

mod cascades;
mod counter;
mod database;
mod flavor;
mod recount;
mod review;
mod rows;
mod script;
mod triggers;

use std::time::Duration;

use coalescer_model::{
    Ranges, Rejection, Result,
    sink::{
        Finding, Severity, async_trait,
        outbox::{Fate, Letter, Outbox, Page, Piece, Script, Survey},
    },
};

pub use self::{
    database::{Database, Mode, Reply},
    flavor::{Flavor, joined},
    review::findings,
    rows::{TAKEN, claims},
};

pub struct Tables<'a>(pub &'a dyn Database);

#[async_trait]
impl Outbox for Tables<'_> {
    async fn read(&self, ids: &Ranges, rows: usize, bytes: usize) -> Result<Page> {
        rows::read(self.0, ids, rows, bytes).await
    }

    async fn writers(&self, gaps: &Ranges) -> Result<Option<Vec<String>>> {
        rows::writers(self.0, gaps).await
    }

    fn blind_time(&self) -> Duration {
        Duration::from_secs((self.0.flavor() == Flavor::Mysql).into())
    }

    async fn lead(&self, own: i64) -> Result<bool> {
        rows::lead(self.0, own).await
    }

    async fn survey(&self) -> Result<Survey> {
        rows::survey(self.0).await
    }

    async fn set_aside(&self, rows: &[(u64, Rejection)]) -> Result<()> {
        rows::set_aside(self.0, rows).await
    }

    async fn letters(&self, after: u64, limit: usize) -> Result<Vec<Letter>> {
        rows::letters(self.0, after, limit).await
    }

    async fn end_letter(&self, id: u64, fate: Fate<'_>) -> Result<()> {
        rows::end_letter(self.0, id, fate).await
    }

    async fn check(&self) -> Result<()> {
        let is_failure = |it: &Finding| it.severity == Severity::Failure;
        crate::shared::judge(
            findings(self.0).await.into_iter().filter(|it| it.as_ref().map_or(true, is_failure)),
        )
    }

    async fn script(&self, is_direct: bool) -> Result<Script> {
        script::write(self.0, is_direct).await
    }

    async fn piece(&self, counter: usize, after: Option<&str>) -> Result<Piece> {
        recount::piece(self.0, counter, after).await
    }

    async fn correct(&self, version: i64, bodies: &[String]) -> Result<Option<i64>> {
        recount::correct(self.0, version, bodies).await
    }
}
