//! Putting off Ctrl-C and SIGTERM until a temporary file has been deleted.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use signal_hook::consts::TERM_SIGNALS;
use signal_hook::{flag, low_level};

/// While this lives, a signal to stop is only noted. Dropping it then ends the program as that signal would have.
pub struct DeferredInterrupts {
    /// The signal's number, or 0.
    received: Arc<AtomicUsize>,
    /// A handler cannot be removed, so once this is set ours act as the default does.
    is_over: Arc<AtomicBool>,
}

impl DeferredInterrupts {
    pub fn start() -> io::Result<Self> {
        let deferred = Self { received: Arc::default(), is_over: Arc::default() };
        for &signal in TERM_SIGNALS {
            flag::register_usize(signal, deferred.received.clone(), signal as usize)?;
            flag::register_conditional_default(signal, deferred.is_over.clone())?;
        }
        // A hangup must not stop a job under `nohup`, and the program is about to end anyway, so it finishes the file.
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGHUP, Arc::default())?;
        Ok(deferred)
    }

    /// An error if a signal has arrived, so that the caller cleans up as after any other.
    pub fn check(&self) -> io::Result<()> {
        if self.received.load(SeqCst) == 0 { Ok(()) } else { Err(io::ErrorKind::Interrupted.into()) }
    }
}

impl Drop for DeferredInterrupts {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        if let signal @ 1.. = self.received.load(SeqCst) {
            // If this fails, the error from `check` still ends the program.
            let _ = low_level::emulate_default_handler(signal as i32);
        }
    }
}
