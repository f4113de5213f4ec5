//! Where the instances have noted that an input stands.

use super::{Client, write::producer};
use crate::{Result, Text, engine::Origin, grpc::pb};

impl Client {
    /// The furthest, since a reader goes on only once every instance has taken its share.
    pub(crate) async fn position(&self, name: &Text) -> Result<Option<(u64, Text)>> {
        let request = || pb::GetPositionRequest { producer: name.to_string() };
        let all =
            self.ask_all(|mut stub| async move { stub.get_position(request()).await }).await?;
        let given = all.into_iter().filter(|it| !it.position.is_empty());
        Ok(given.map(|it| (it.floor, it.position.into())).max())
    }

    /// Who reads the input, as each instance's store has it.
    pub(crate) async fn claim_input(&self, input: &str, reader: &str) -> Result<Vec<String>> {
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
