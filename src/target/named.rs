//! Inputs with a name. A journal keeps how far one was read, and the store which journal that is.

use super::{PAUSE, Target};
use crate::{
    Error, ErrorKind, Result,
    clock::random,
    ingest::{Claim, Resume, claim::claim_input},
};

impl Target {
    /// Where the input of this name is to go on.
    pub async fn resume(&self, name: &str) -> Result<Resume> {
        let mut resume = self.kept(Resume::named(name)?).await?;
        if resume.mark.reader == 0 {
            resume.mark.reader = random()?.max(1);
        }
        Ok(resume)
    }

    /// Has the store note that this journal, at `place`, reads the input. It fails if another does.
    /// `waits` is told each time why it goes on waiting.
    pub async fn claim(
        &self,
        claim: &Claim,
        place: &str,
        mut waits: impl FnMut(Error),
    ) -> Result<()> {
        let Claim { producer, first_line, reader } = claim;
        // The journal comes first, or after a kill it would not know the note for its own.
        loop {
            let mut kept = self.kept(Resume::new(producer.clone())).await?;
            if std::mem::replace(&mut kept.mark.reader, *reader) == *reader {
                break;
            }
            self.note(&kept.position(kept.floor, &kept.mark, Vec::new())).await?;
            if self.kept(Resume::new(producer.clone())).await?.mark.reader != *reader {
                tokio::time::sleep(PAUSE).await;
            }
        }
        let (input, own) = (format!("{producer}:{first_line:016x}"), format!("{reader:016x} "));
        let noted = format!("{own}{place}");
        let readers = loop {
            let readers = match self {
                Self::Service(client) => client.claim_input(&input, &noted).await,
                Self::Embedded(it) => {
                    claim_input(&it.engine().host, &input, &noted).await.map(|it| vec![it])
                }
            };
            match readers {
                Err(error) if error.kind() == ErrorKind::Unavailable => waits(error),
                readers => break readers?,
            }
            tokio::time::sleep(5 * PAUSE).await;
        };
        let Some(other) = readers.iter().find(|it| !it.starts_with(&own)) else { return Ok(()) };
        Err(Error::new(
            ErrorKind::Locked,
            format_args!(
                "the store has had this input under this name from {}, and only that journal \
                 knows how far it was read, so nothing was loaded; load it there, or give \
                 --restart once to count the whole file again",
                other.split_once(' ').unwrap_or_default().1
            ),
        ))
    }
}
