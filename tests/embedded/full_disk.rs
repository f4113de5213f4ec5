//! A real disk that another program fills.
#![cfg(target_os = "linux")]

use std::{io::Write, path::Path, process::Command, sync::Arc};

use coalescer::{Coalescer, ErrorKind, Update};

use crate::common::{faulty::*, *};

struct Mounted(tempfile::TempDir);

impl Mounted {
    fn new() -> Self {
        let (directory, args) =
            (tempfile::tempdir().unwrap(), ["-t", "tmpfs", "-o", "size=64m", "none"]);
        assert!(Command::new("mount").args(args).arg(directory.path()).status().unwrap().success());
        Self(directory)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.0.path()).status();
    }
}

fn fill(disk: &Path) {
    let mut file =
        std::fs::File::options().create(true).append(true).open(disk.join("other")).unwrap();
    while file.write_all(&[1; 4096]).is_ok() {}
}

#[test(flavor = "multi_thread")]
#[ignore = "needs the right to mount"]
async fn what_is_pending_survives_a_restart_and_is_stored_on_a_disk_that_stays_full() {
    let (disk, rig) = (Mounted::new(), Rig::new());
    let sink: Arc<Faulty> = rig.sink.clone();
    let open = async || {
        Coalescer::builder(disk.0.path().join("data"))
            .shared_sink(sink.clone())
            .open()
            .await
            .unwrap()
    };
    sink.inject(|_| down());
    let (coalescer, mut accepted) = (open().await.with_max_wait(ms(100)), 0);
    let update = |key: i64| incr(key, 1).set("text", "x".repeat(10_000));
    let refusal = loop {
        if accepted >= 1200 {
            fill(disk.0.path());
        }
        match coalescer.write(update(accepted)).await {
            Ok(_) => accepted += 1,
            Err(error) => break error,
        }
    };
    assert!(
        accepted >= 1200 && refusal.may_resend() && refusal.to_string().contains("disk"),
        "{refusal}"
    );
    drop(coalescer);

    fill(disk.0.path());
    let coalescer = open().await;
    fill(disk.0.path());
    sink.heal();
    coalescer.flush().await.unwrap();
    for key in 0..=accepted {
        assert_eq!(sink.stored(key).await, (key < accepted).then_some(1));
    }

    // It gives back what it no longer needs, and refuses once that is taken too.
    let write = async || coalescer.write(Update::new("k").set("text", "x".repeat(1 << 20))).await;
    until("it refuses", async || {
        fill(disk.0.path());
        write().await.is_err_and(|error| error.kind() == ErrorKind::Unavailable)
    })
    .await;
    coalescer.shutdown(HOUR).await.unwrap();
    fill(disk.0.path());
    let coalescer = open().await;
    std::fs::remove_file(disk.0.path().join("other")).unwrap();
    until("it accepts", async || coalescer.write(update(0)).await.is_ok()).await;
}
