//! Where the instances have noted that an input stands.

use coalescer_engine::Origin;
use coalescer_model::Result;

use super::{Client, write::producer};
use crate::grpc::pb;

impl Client {
    /// Who reads the input, as each instance's store has it.
    #[doc(hidden)]
    pub async fn claim_input(&self, input: &str, reader: &str) -> Result<Vec<String>> {
        let request = || pb::ClaimInputRequest { input: input.into(), reader: reader.into() };
        let all = self.ask_all(|mut stub| async move { stub.claim_input(request()).await }).await?;
        Ok(all.into_iter().map(|it| it.reader).collect())
    }

    /// Tells every instance, so that the position outlives any one of them.
    pub(crate) async fn note_position(&self, input: &Origin) -> Result<()> {
        let request = || pb::WriteRequest { producer: Some(producer(input)), ..Default::default() };
        self.ask_all(|mut stub| async move { stub.write(request()).await }).await.map(drop)
    }
}
