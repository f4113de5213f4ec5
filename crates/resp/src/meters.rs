//! The front end's metrics. `docs/monitoring.md` lists them.

use coalescer_model::config::Monitor;
use metrics::{Counter, Gauge, Label};

#[derive(Clone, Copy)]
pub enum Way {
    Merged,
    Read,
    Passed,
}

#[derive(Clone)]
pub struct Meters {
    commands: [Counter; 3],
    connections: Gauge,
}

/// Counts as a connection until it is dropped.
pub struct Connected<'a>(&'a Gauge);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

impl Meters {
    pub fn new(monitor: &Monitor) -> Self {
        let own = Vec::from_iter(monitor.name.iter().map(|own| Label::new("name", own.clone())));
        let (commands, connections) =
            ("coalescer_resp_commands_total", "coalescer_resp_connections");
        metrics::describe_counter!(commands, "Redis commands, by the way that they went.");
        metrics::describe_gauge!(connections, "Open connections of Redis clients.");
        let counter =
            |way| metrics::counter!(commands, [&own[..], &[Label::new("way", way)]].concat());
        Self {
            commands: ["merged", "read", "passed"].map(counter),
            connections: metrics::gauge!(connections, own),
        }
    }

    #[inline]
    pub fn count(&self, way: Way, commands: usize) {
        self.commands[way as usize].increment(commands as u64);
    }

    pub fn connected(&self) -> Connected<'_> {
        self.connections.increment(1);
        Connected(&self.connections)
    }
}
