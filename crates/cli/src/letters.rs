//! `coalescer dead-letters`.

use std::time::Duration;

use clap::{ArgGroup, Subcommand};
use coalescer_client::target::Target;
use coalescer_engine::{FIRST_OUTBOX_LETTER, LetterGroup, Mend, Request, ask};
use coalescer_model::{Config, DeadLetter, Error, ErrorKind, Key, Result};

use crate::{
    output::{Success, note, print},
    target,
};

/// How long one of several instances that does not answer may hold up the others.
const PATIENCE: Duration = Duration::from_secs(2);
/// Ids in one call.
const AT_ONCE: usize = 10_000;

#[derive(Subcommand)]
pub enum Letters {
    /// Print one JSON line for each
    List(Choice),
    /// Print the largest groups, each with its reason and the commands for it
    Summary,
    /// Send them again as new updates
    #[command(group(choice_is_needed()))]
    Retry(Choice),
    /// Change them, and send them again in the same step
    #[command(group(choice_is_needed()))]
    Mend(Mending),
    /// Discard them
    #[command(group(choice_is_needed()))]
    Drop(Choice),
}

fn choice_is_needed() -> ArgGroup {
    ArgGroup::new("which").args(["ids", "all", "table", "record_of", "table_of"]).required(true)
}

#[derive(clap::Args, Default)]
#[group(multiple = false)]
pub struct Choice {
    /// Their ids
    ids: Vec<u64>,
    /// Every dead letter
    #[arg(long)]
    all: bool,
    /// All of this table
    #[arg(long, value_name = "NAME")]
    table: Option<String>,
    /// All of the record that this letter belongs to
    #[arg(long, value_name = "ID")]
    record_of: Option<u64>,
    /// All of the table that this letter belongs to
    #[arg(long, value_name = "ID")]
    table_of: Option<u64>,
}

#[derive(clap::Args)]
pub struct Mending {
    #[command(flatten)]
    choice: Choice,
    #[command(flatten)]
    changes: Changes,
    /// Print what would be sent, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
struct Changes {
    /// Operations that replace those on the same fields, such as '{"incr":{"n":5}}'
    #[arg(long, value_name = "JSON")]
    with: Option<String>,
    /// Leave out the changes to this field
    #[arg(long, value_name = "FIELD")]
    drop_field: Vec<String>,
    /// Move the changes of one field to another
    #[arg(long, value_name = "OLD=NEW", value_parser = pair)]
    rename_field: Vec<(String, String)>,
    /// Send them to this key: JSON such as 42, '"42"' or '["ann",7]', or else text
    #[arg(long, value_name = "KEY", allow_negative_numbers = true)]
    to_key: Option<String>,
    /// Send them to this table
    #[arg(long, value_name = "NAME")]
    to_table: Option<String>,
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(old, new)| (old.into(), new.into())).ok_or("expected OLD=NEW")
}

impl Changes {
    fn mend(&self) -> Mend {
        Mend {
            table: self.to_table.as_ref().map(Into::into),
            key: self.to_key.as_ref().map(|it| Key::from_json(it).unwrap_or_else(|_| it.into())),
            drop_fields: self.drop_field.iter().map(Into::into).collect(),
            rename_fields: self.rename_field.iter().map(|(a, b)| (a.into(), b.into())).collect(),
            with: self.with.clone(),
        }
    }
}

impl Choice {
    fn has_ids(&self) -> bool {
        !self.ids.is_empty() || self.record_of.or(self.table_of).is_some()
    }

    fn among(&self, mut all: Vec<DeadLetter>) -> Result<Vec<DeadLetter>> {
        let record = |id: &u64| match all.binary_search_by_key(id, |letter| letter.id) {
            Ok(place) => Ok(all[place].record.clone()),
            Err(_) => {
                Err(Error::new(ErrorKind::Invalid, format_args!("there is no dead letter {id}")))
            }
        };
        self.ids.iter().try_for_each(|id| record(id).map(drop))?;
        let [of_record, of_table] =
            [self.record_of, self.table_of].map(|id| id.as_ref().map(record));
        let (of_record, of_table) = (of_record.transpose()?, of_table.transpose()?);
        all.retain(|DeadLetter { id, record, .. }| {
            (self.ids.is_empty() || self.ids.contains(id))
                && self.table.as_ref().is_none_or(|table| *table == *record.table)
                && of_record.as_ref().is_none_or(|it| it == record)
                && of_table.as_ref().is_none_or(|it| it.table == record.table)
        });
        Ok(all)
    }

    async fn letters(&self, target: &Target) -> Result<Vec<DeadLetter>> {
        self.among(target.dead_letters(0, usize::MAX).await?)
    }

    /// Ids that are given go as they are, so that a wrong one stops no other.
    async fn ids(&self, target: &Target) -> Result<Vec<u64>> {
        if !self.ids.is_empty() {
            return Ok(self.ids.clone());
        }
        Ok(self.letters(target).await?.iter().map(|letter| letter.id).collect())
    }
}

/// What numbers its own letters: a data directory, a cluster, or one instance of a fleet.
struct Holder {
    target: Target,
    /// Its address, if there are others.
    instance: Option<String>,
    /// The flags that lead a command to it.
    options: String,
    /// All instances have the letters of their outbox, which the first alone lists.
    is_first: bool,
}

async fn holders(mut config: Config) -> Result<Vec<Holder>> {
    let servers = config.client.servers.clone();
    let options = target::options(&config);
    let whole = target::open_existing(config.clone()).await?;
    if !whole.is_fleet().await {
        return Ok(vec![Holder { target: whole, instance: None, options, is_first: true }]);
    }
    config.client.retry_for = config.client.retry_for.min(PATIENCE);
    let mut holders = Vec::new();
    for server in servers {
        config.client.servers = vec![server.clone()];
        let (options, instance) = (target::options(&config), Some(server));
        holders.push(Holder {
            target: target::open_existing(config.clone()).await?,
            instance,
            options,
            is_first: holders.is_empty(),
        });
    }
    Ok(holders)
}

pub async fn run(config: Config, command: Letters) -> Result<Success> {
    let (timeout, holders) = (config.timeout, holders(config).await?);
    let has_ids = match &command {
        Letters::List(it) | Letters::Retry(it) | Letters::Drop(it) => it.has_ids(),
        Letters::Mend(it) => it.choice.has_ids(),
        Letters::Summary => false,
    };
    if has_ids && holders.len() > 1 {
        let why = "each instance numbers its own dead letters, so give an id with one --server";
        return Err(Error::new(ErrorKind::Invalid, why));
    }
    let mut success = true;
    for holder in &holders {
        success &= match (holder.run(&command, timeout).await, &holder.instance) {
            (Err(error), Some(instance)) if error.kind() != ErrorKind::Denied => {
                let cause = error.to_string();
                let is_named = cause.starts_with(instance.rsplit('/').next().unwrap_or_default());
                note(if is_named { cause } else { format!("{instance}: {cause}") });
                false
            }
            (outcome, _) => outcome?,
        };
    }
    Ok(success)
}

impl Holder {
    async fn run(&self, command: &Letters, timeout: Duration) -> Result<Success> {
        let target = &self.target;
        match command {
            Letters::List(choice) => {
                let mut letters = choice.letters(target).await?;
                letters.retain(|it| self.is_first || it.id < FIRST_OUTBOX_LETTER);
                self.list(&letters)
            }
            Letters::Summary => {
                let all = Choice::default().letters(target).await?;
                let place = self.instance.as_ref().map_or(String::new(), |it| format!(" on {it}"));
                print(format_args!("Dead letters{place}: {}", all.len()))?;
                let groups = LetterGroup::of(&all);
                let mut lines = groups.iter().flat_map(|group| describe(group, &self.options));
                lines.try_for_each(|line| print(line).map(drop)).map(|()| true)
            }
            Letters::Drop(choice) => {
                let mut outcome = Ok(());
                for ids in choice.ids(target).await?.chunks(AT_ONCE) {
                    outcome = outcome.and(target.drop_dead_letters(ids).await);
                }
                outcome.map(|()| true)
            }
            Letters::Retry(choice) => self.resend(choice, None, timeout).await,
            Letters::Mend(Mending { choice, changes, dry_run: false }) => {
                self.resend(choice, Some(&changes.mend()), timeout).await
            }
            Letters::Mend(Mending { choice, changes, dry_run: true }) => {
                let (mend, mut letters) = (changes.mend(), choice.letters(target).await?);
                for letter in &mut letters {
                    (letter.record, letter.patch) =
                        mend.apply(letter.id, letter.record.clone(), letter.patch.clone())?;
                }
                self.list(&letters)
            }
        }
    }

    fn list(&self, letters: &[DeadLetter]) -> Result<Success> {
        let start = match &self.instance {
            Some(instance) => format!("{{\"instance\":{},", serde_json::Value::from(&**instance)),
            None => "{".into(),
        };
        for letter in letters {
            if !print(letter.to_json().replacen('{', &start, 1))? {
                break;
            }
        }
        Ok(true)
    }

    /// Ends when they are stored, or dead letters again.
    async fn resend(
        &self,
        choice: &Choice,
        mend: Option<&Mend>,
        timeout: Duration,
    ) -> Result<Success> {
        let target = &self.target;
        let (before, mut sent) = (target::letters_before(target).await?, Ok(()));
        let newest = target::newest_in_outbox(target).await;
        for ids in choice.ids(target).await?.chunks(AT_ONCE) {
            sent = sent.and(match mend {
                Some(mend) => ask(&**target, Request::MendLetters(ids.into(), mend.clone())).await,
                None => target.retry_dead_letters(ids).await,
            });
        }
        let drained = target.drain(timeout, |_| ()).await;
        let all_went = sent.and(drained).and(target::report_letters(target, before).await)?;
        Ok(target::report_outbox(target, newest).await && all_went)
    }
}

/// A group, with the commands that act on it. `options` lead them to its holder.
pub fn describe(group: &LetterGroup, options: &str) -> [String; 5] {
    [
        String::new(),
        group.title(),
        format!("  newest, at {:.0}: {}", group.time, group.reason),
        format!("  {}", group.command("retry", options)),
        format!("  {}", group.command("drop", options)),
    ]
}
