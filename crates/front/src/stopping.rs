//! Tells connections that the service is ending.

use tokio::sync::watch;

/// Turns true when the service begins to stop.
#[derive(Clone)]
pub struct Stopping(pub watch::Receiver<bool>);

impl Stopping {
    pub fn has_begun(&self) -> bool {
        *self.0.borrow()
    }

    pub async fn begins(mut self) {
        let _ = self.0.wait_for(|&has_begun| has_begun).await;
    }
}
