//! Tells an asyncio loop which calls can go on, without any other thread taking the GIL.

use std::{
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    sync::{Arc, Mutex, PoisonError},
    task::{Wake, Waker},
};

use pyo3::prelude::*;

#[pyclass(frozen, module = "coalescer._native")]
pub struct Bell(Arc<Line>);

struct Line {
    woken: Mutex<Vec<u64>>,
    /// Readable while a call is woken.
    ear: UnixStream,
    mouth: UnixStream,
}

struct Ring(Arc<Line>, u64);

impl Wake for Ring {
    fn wake(self: Arc<Self>) {
        let Self(line, ticket) = &*self;
        let mut woken = line.woken.lock().unwrap_or_else(PoisonError::into_inner);
        woken.push(*ticket);
        if woken.len() == 1 {
            let _ = (&line.mouth).write(&[0]);
        }
    }
}

impl Bell {
    pub fn waker(&self, ticket: u64) -> Waker {
        Arc::new(Ring(self.0.clone(), ticket)).into()
    }
}

#[pymethods]
impl Bell {
    #[new]
    fn new() -> PyResult<Self> {
        let (ear, mouth) = UnixStream::pair()?;
        ear.set_nonblocking(true)?;
        Ok(Self(Arc::new(Line { woken: Mutex::default(), ear, mouth })))
    }

    fn fileno(&self) -> i32 {
        self.0.ear.as_raw_fd()
    }

    fn take(&self) -> Vec<u64> {
        let mut woken = self.0.woken.lock().unwrap_or_else(PoisonError::into_inner);
        let _ = (&self.0.ear).read(&mut [0]);
        std::mem::take(&mut woken)
    }
}
