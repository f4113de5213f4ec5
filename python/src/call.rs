//! A call that has not ended, for a thread to wait for or for an asyncio loop to poll.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
    time::Duration,
};

use coalescer::Result;
use futures::{FutureExt, future::BoxFuture};
use pyo3::{exceptions::PyRuntimeError, prelude::*};

use crate::{
    bell::Bell,
    process::{Owned, runtime},
    report::raised,
};

/// How often a thread that waits looks for Ctrl-C.
const SIGNALS: Duration = Duration::from_millis(50);

/// Makes the result's Python object, once the GIL is held.
type Outcome = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Work = Option<Owned<BoxFuture<'static, Outcome>>>;

#[pyclass(frozen, generic, module = "coalescer._native")]
pub struct Call(Mutex<Work>);

impl Call {
    pub fn new<T: Send + 'static>(
        work: impl Future<Output = Result<T>> + Send + 'static,
        show: impl for<'py> FnOnce(Python<'py>, T) -> PyResult<Bound<'py, PyAny>> + Send + 'static,
    ) -> Self {
        let outcome = |result: Result<T>| -> Outcome {
            Box::new(|py| show(py, result.map_err(raised)?).map(Bound::unbind))
        };
        Self(Mutex::new(Some(Owned::new(work.map(outcome).boxed()))))
    }

    fn work(&self) -> MutexGuard<'_, Work> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn future(work: &mut Work) -> PyResult<&mut BoxFuture<'static, Outcome>> {
    let gone = || PyRuntimeError::new_err("the call has ended, or began before a fork");
    work.as_mut().and_then(Owned::get_mut).ok_or_else(gone)
}

#[pymethods]
impl Call {
    fn wait(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let (runtime, mut work) = (runtime(py)?, self.work().take());
        loop {
            let future = future(&mut work)?;
            match py
                .detach(|| runtime.block_on(async { tokio::time::timeout(SIGNALS, future).await }))
            {
                Ok(outcome) => return outcome(py),
                Err(_) => py.check_signals()?,
            }
        }
    }

    /// The result in a tuple, or `None` if the bell will ring with this ticket.
    fn poll(&self, py: Python<'_>, bell: &Bell, ticket: u64) -> PyResult<Option<(Py<PyAny>,)>> {
        let (_entered, mut work) = (runtime(py)?.enter(), self.work().take());
        match future(&mut work)?.poll_unpin(&mut Context::from_waker(&bell.waker(ticket))) {
            Poll::Ready(outcome) => Ok(Some((outcome(py)?,))),
            Poll::Pending => {
                *self.work() = work;
                Ok(None)
            }
        }
    }

    fn cancel(&self) {
        *self.work() = None;
    }
}
