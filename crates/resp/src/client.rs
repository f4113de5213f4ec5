//! One connection's client.

use crate::{
    front::{Front, Sender},
    wire::{Flow, Gone, Wire},
};

/// One connection's client.
pub struct Client {
    pub wire: Wire,
    pub sender: Sender,
    pub is_admin: bool,
}

impl Client {
    /// It comes before any use of the socket. If it fails, the client sees what a crash would show.
    pub async fn sync(&mut self, front: &Front) -> Flow {
        let Some(coalescer) = front.backend.alone() else { return Ok(()) };
        coalescer.sync(&mut self.sender.unsynced).await.map_err(|_| Gone)
    }

    pub async fn make_room(&mut self, front: &Front) -> Flow {
        if self.wire.is_crowded() {
            self.sync(front).await?;
            self.wire.make_room().await?;
        }
        Ok(())
    }
}
