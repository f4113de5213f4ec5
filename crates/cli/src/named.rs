//! Inputs with a name. A journal keeps how far one was read, and the store which journal that is.

use std::time::Duration;

use coalescer_client::target::Target;
use coalescer_ingest::{Claim, Resume, claim::claim_input};
use coalescer_model::{Error, ErrorKind, Result};
use coalescer_support::clock::random;

/// Between tries to note something.
pub const PAUSE: Duration = Duration::from_millis(100);

/// Where the input of this name is to go on.
pub async fn resume(target: &Target, name: &str) -> Result<Resume> {
    let mut resume = as_kept(target, Resume::named(name)?).await?;
    if resume.mark.reader == 0 {
        resume.mark.reader = random()?.max(1);
    }
    Ok(resume)
}

/// Has the store note that this journal, at `place`, reads the input. It fails if another does.
/// `waits` is told each time why it goes on waiting.
pub async fn claim(
    target: &Target,
    claim: &Claim,
    place: &str,
    mut waits: impl FnMut(Error),
) -> Result<()> {
    let Claim { producer, first_line, reader } = claim;
    // The journal comes first, or after a kill it would not know the note for its own.
    loop {
        let mut kept = as_kept(target, Resume::new(producer.clone())).await?;
        if std::mem::replace(&mut kept.mark.reader, *reader) == *reader {
            break;
        }
        target.note(&kept.position(kept.floor, &kept.mark, Vec::new()).0).await?;
        if as_kept(target, Resume::new(producer.clone())).await?.mark.reader != *reader {
            tokio::time::sleep(PAUSE).await;
        }
    }
    let (input, own) = (format!("{producer}:{first_line:016x}"), format!("{reader:016x} "));
    let noted = format!("{own}{place}");
    let readers = loop {
        let readers = match target {
            Target::Service(client) => client.claim_input(&input, &noted).await,
            Target::Embedded(it) => claim_input(it.host(), &input, &noted).await.map(|it| vec![it]),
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

/// `start`, or else where its producer has come to.
async fn as_kept(target: &Target, start: Resume) -> Result<Resume> {
    match target.position(&start.producer).await? {
        Some((floor, position)) => start.at(floor, &position),
        None => Ok(start),
    }
}
