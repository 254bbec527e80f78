//! Requests to stop, caught so that a command can clean up first.

use std::{fmt, io, process::ExitCode};

/// The error of a command that was told to stop, with the signal's number.
#[derive(Debug)]
pub struct Interrupted(u8);

impl Interrupted {
    /// What a shell reports for a process that the signal killed.
    pub fn exit_code(&self) -> ExitCode {
        ExitCode::from(128 + self.0)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

/// Catches signals from this call on. The future ends at the first one.
#[cfg(unix)]
pub fn interruption() -> io::Result<impl Future<Output = Interrupted>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut hangup = signal(SignalKind::hangup())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = hangup.recv() => Interrupted(1),
            _ = interrupt.recv() => Interrupted(2),
            _ = terminate.recv() => Interrupted(15),
        }
    })
}

#[cfg(windows)]
pub fn interruption() -> io::Result<impl Future<Output = Interrupted>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move {
        interrupt.recv().await;
        Interrupted(2)
    })
}
