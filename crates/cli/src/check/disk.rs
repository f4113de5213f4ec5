//! The disk of the data directory. Every durable write waits for one of its syncs.

use std::{
    io::{self, Write},
    path::Path,
    time::{Duration, Instant},
};

use coalescer_model::sink::{Finding, Severity};
use coalescer_support::scratch;

const MOST_SYNCS: usize = 25;
/// A slow disk gets fewer syncs.
const PATIENCE: Duration = Duration::from_millis(500);
/// Past this, a caller that waits for each write makes under 50 a second.
const SLOW: Duration = Duration::from_millis(20);

pub fn inspect(data: &Path) -> Vec<Finding> {
    let measure = || {
        let journal = std::path::absolute(data.join("journal"))?;
        let directory = scratch::nearest_existing(&journal).canonicalize()?;
        let mounts = std::fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        Ok(judge(median_sync(&directory)?, is_memory(&mounts, &directory)))
    };
    let (severity, message) = measure().unwrap_or_else(|error: io::Error| {
        let remedy = "give --data a directory that this user may write, on a disk with room";
        (Severity::Failure, format!("cannot write in {}: {error}; {remedy}", data.display()))
    });
    vec![Finding::new(severity, "disk", message)]
}

fn judge(sync: Duration, is_memory: bool) -> (Severity, String) {
    let seen = format!("a sync takes {:.2} ms", sync.as_secs_f64() * 1000.0);
    let risk = match () {
        () if is_memory => {
            "but the data directory is in memory, so a reboot loses what is pending; \
             give --data a directory on a disk"
        }
        () if sync > SLOW => {
            "and every durable write waits for one; give --data a faster disk, or write in batches"
        }
        () => return (Severity::Fine, seen),
    };
    (Severity::Risk, format!("{seen}, {risk}"))
}

fn median_sync(directory: &Path) -> io::Result<Duration> {
    let mut file = scratch::file_in(directory)?;
    let mut times = Vec::new();
    while times.len() < MOST_SYNCS && times.iter().sum::<Duration>() < PATIENCE {
        let started = Instant::now();
        file.write_all(&[1; 512])?;
        file.sync_data()?;
        times.push(started.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 2])
}

/// `mounts` is Linux's table, in which a later line hides an earlier one.
fn is_memory(mounts: &str, directory: &Path) -> bool {
    let kind = mounts.lines().rev().find_map(|line| {
        let mut words = line.split(' ').skip(1);
        let (point, kind) = (words.next()?.replace("\\040", " "), words.next()?);
        directory.starts_with(point).then_some(kind)
    });
    matches!(kind, Some("tmpfs" | "ramfs"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_disk_and_memory_are_risks() {
        let mounts = "/dev/a / ext4 rw 0 0\ntmpfs /my\\040run tmpfs rw 0 0\n\
                      /dev/b /my\\040run/disk xfs rw 0 0\n";
        let paths = ["/var/data", "/my run/data", "/my run/disk/data", "/my running"];
        assert_eq!(paths.map(|it| is_memory(mounts, Path::new(it))), [false, true, false, false]);
        assert_eq!(judge(SLOW, false), (Severity::Fine, "a sync takes 20.00 ms".into()));
        assert_eq!([judge(2 * SLOW, false).0, judge(SLOW, true).0], [Severity::Risk; 2]);
    }
}
