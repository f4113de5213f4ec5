//! Finds the interrupted load of a file that has no name.
//!
//! Each load is a producer of its own, so two never share numbers. Two more positions, the
//! bookmarks, lead to it until it has finished. One is found by the machine and the path, whatever
//! the file holds by then. The other is found by the path and the first bytes, as from a new
//! container.

use std::{fs::File, io::Read, path::Path};

use coalescer_client::target::Target;
use coalescer_engine::Origin;
use coalescer_ingest::{Input, Resume};
use coalescer_model::{Error, Result, Text};
use coalescer_support::{blocking, clock::random};
use futures::future::try_join_all;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

use crate::named::PAUSE;

const HEAD_BYTES: u64 = 4096;

/// What both bookmarks hold, as JSON. A later version gives it members that this one refuses.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bookmark {
    producer: Text,
    by_place: Text,
    by_content: Text,
    process: u32,
}

/// How the load of a file begins.
pub struct Start {
    pub resume: Resume,
    /// What an interrupted load had read, if this one goes on with it.
    pub lines: Option<u64>,
    /// A process that is still loading the same file, beside this load.
    pub running: Option<u32>,
    pub bookmark: Bookmark,
    /// The positions of an earlier load that this one makes needless.
    stale: Vec<Text>,
}

impl Bookmark {
    fn new(path: &Path, machine: &str, purpose: u64) -> Result<Self> {
        let failed = |error| Error::config(format_args!("{}: {error}", path.display()));
        let (path, mut head) = (path.canonicalize().map_err(failed)?, Vec::new());
        File::open(&path)
            .and_then(|it| it.take(HEAD_BYTES).read_to_end(&mut head))
            .map_err(failed)?;
        let seed = hash(path.as_os_str().as_encoded_bytes(), purpose);
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let name = String::from_iter(name.chars().filter(|it| !it.is_control()).take(40));
        Ok(Self {
            producer: format!("load:{name}:{:016x}", random()?).into(),
            by_place: format!("place:{:016x}", hash(machine.as_bytes(), seed)).into(),
            by_content: format!("content:{:016x}", hash(&head, seed)).into(),
            process: std::process::id(),
        })
    }

    fn names(&self) -> [&Text; 3] {
        [&self.by_place, &self.by_content, &self.producer]
    }

    /// Whether its process is still there, as far as the system shows that.
    fn is_running(&self) -> bool {
        let command =
            |process| std::fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
        let is_load = command(self.process).split(|&byte| byte == 0).any(|word| word == b"load");
        self.process != std::process::id() && is_load
    }
}

/// Where the load of this file begins. `probe` is the file, opened once more.
pub async fn start_load(
    target: &Target,
    path: &Path,
    probe: Input,
    is_restart: bool,
) -> Result<Start> {
    let machine = match target {
        Target::Embedded(_) => String::new(),
        Target::Service(_) => whoami::hostname().unwrap_or_default(),
    };
    let bookmark = Bookmark::new(path, &machine, probe.purpose())?;
    let resume = Resume::new(bookmark.producer.clone());
    let mut start = Start { resume, lines: None, running: None, bookmark, stale: Vec::new() };
    let earlier = match find_bookmark(target, &start.bookmark.by_place).await? {
        None => find_bookmark(target, &start.bookmark.by_content).await?,
        found => found,
    };
    let Some(earlier) = earlier else { return Ok(start) };
    let is_from_here = earlier.by_place == start.bookmark.by_place;
    if is_from_here && matches!(target, Target::Service(_)) && earlier.is_running() {
        // One that has just been killed takes a moment to go.
        tokio::time::sleep(5 * PAUSE).await;
        start.running = earlier.is_running().then_some(earlier.process);
        if start.running.is_some() {
            return Ok(start);
        }
    }
    let resume = Resume::new(earlier.producer.clone());
    let resume = match target.position(&earlier.producer).await? {
        Some((_, position)) if &*position == Origin::ENDED => return Ok(start),
        Some((floor, position)) => resume.at(floor, &position)?,
        // Its first batch may still be on its way.
        None if is_from_here => resume,
        None => return Ok(start),
    };
    let (name, expected) = (probe.name.clone(), resume.clone());
    match blocking(move || probe.continues(&expected)).await?.filter(|_| !is_restart) {
        Some(lines) => {
            start.bookmark.producer = earlier.producer.clone();
            (start.lines, start.resume) = ((resume.mark.read > 0).then_some(lines), resume);
        }
        None if !is_from_here => return Ok(start),
        None if is_restart || resume.mark.is_whole => {}
        None => {
            return Err(Error::config(format_args!(
                "{name} has changed in the part that an interrupted load has counted, so \
                 nothing of it was loaded; put that part back, or give --restart to count \
                 the whole file"
            )));
        }
    }
    let is_stale = |name: &&Text| !start.bookmark.names().contains(name);
    start.stale = earlier.names().into_iter().filter(is_stale).cloned().collect();
    Ok(start)
}

async fn find_bookmark(target: &Target, name: &Text) -> Result<Option<Bookmark>> {
    let found = target.position(name).await?.filter(|(_, text)| &**text != Origin::ENDED);
    let foreign = |_| Error::config("a later release has begun to load this file");
    found.map(|(_, text)| serde_json::from_str(&text).map_err(foreign)).transpose()
}

/// Must end before the load's first update is sent.
pub async fn set_bookmarks(target: &Target, Start { bookmark, stale, .. }: &Start) -> Result<()> {
    let text = serde_json::to_string(bookmark).map_err(Error::config)?;
    let names = [&bookmark.by_place, &bookmark.by_content];
    try_join_all(names.map(|name| keep(target, name, &text))).await?;
    try_join_all(stale.iter().map(|name| keep(target, name, Origin::ENDED))).await.map(drop)
}

/// From here on, the same files are a new load.
pub async fn end_loads(target: &Target, bookmarks: &[Bookmark]) -> Result<()> {
    let mut names = Vec::new();
    for bookmark in bookmarks {
        names.push(&bookmark.producer);
        for name in [&bookmark.by_place, &bookmark.by_content] {
            // A load that began later may have taken it over.
            let is_own = find_bookmark(target, name).await?.as_ref() == Some(bookmark);
            names.extend(is_own.then_some(name));
        }
    }
    try_join_all(names.into_iter().map(|name| keep(target, name, Origin::ENDED))).await.map(drop)
}

/// Replaces a position, and waits for as long as the journal has no room for that.
async fn keep(target: &Target, name: &Text, text: &str) -> Result<()> {
    let floor = target.position(name).await?.map_or(0, |(floor, _)| floor) + 1;
    let (producer, position) = (name.clone(), Some(text.into()));
    let origin = Origin { producer, floor, position, ..Origin::default() };
    while !target.note(&origin).await? {
        tokio::time::sleep(PAUSE).await;
    }
    Ok(())
}
