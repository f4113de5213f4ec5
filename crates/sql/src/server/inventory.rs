//! Lists the keys of the default table, a page at a time.

use base64::prelude::{BASE64_STANDARD, Engine};
use coalescer_model::{
    Key, RecordId, Result,
    sink::{Inventory, async_trait, inventory::PAGE},
};

use super::{Dialect, Pages, Purpose, ServerSink, Session, dialect::RowKey};

fn record([key, table, kind]: &RowKey) -> Option<RecordId> {
    let key = match &**kind {
        "integer" => Key::Int(key.parse().ok()?),
        "text" => key.into(),
        "bytes" => BASE64_STANDARD.decode(key).ok()?.into(),
        _ => Key::from_json(key).ok()?,
    };
    Some(RecordId::new(table, key))
}

#[async_trait]
impl<D: Dialect> Inventory for ServerSink<D> {
    fn may_have_layout(&self, table: &str) -> bool {
        self.mappings.get(table).is_none()
    }

    fn holds_documents(&self) -> bool {
        true
    }

    async fn list(&self, visit: &mut (dyn FnMut(RecordId) + Send)) -> Result<()> {
        let mut after = RowKey::default();
        loop {
            let mut session = self.session(0, Purpose::Read).await?;
            let page = session.page(&after).await?;
            session.release();
            page.iter().filter_map(record).for_each(&mut *visit);
            match page.into_iter().nth(PAGE - 1) {
                Some(last) => after = last,
                None => return Ok(()),
            }
        }
    }
}
