//! A supervised child process on a free port, whatever the program.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::Path,
    process::{Child, Command, ExitStatus, Stdio},
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Instant,
};

use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use tempfile::TempDir;

use crate::{PATIENCE, POLL_INTERVAL, port};

/// Another process can take a port between our check and the server's bind.
const START_ATTEMPTS: usize = 5;
const OUTPUT: &str = "output.log";

type MakeCommand = Box<dyn Fn(u16, &Path) -> Command + Send + Sync>;

/// A server with a port and a temporary directory of its own. It stops when this is dropped, and
/// when the test process dies, even by `SIGKILL`.
pub struct Server {
    command: MakeCommand,
    ready_line: &'static str,
    port: u16,
    running: Mutex<Option<Running>>,
    _dir_remover: Watchdog,
    dir: TempDir,
}

impl Server {
    /// Runs `command(port, directory)` and waits until it prints `ready_line`. Its own output is
    /// the proof, because an open port may belong to a stranger who won the race for it.
    pub fn start(
        ready_line: &'static str,
        command: impl Fn(u16, &Path) -> Command + Send + Sync + 'static,
    ) -> Self {
        let dir = TempDir::with_prefix("floodwall-testbed-").expect("create a temporary directory");
        let mut server = Self {
            command: Box::new(command),
            ready_line,
            port: 0,
            running: Mutex::new(None),
            _dir_remover: Watchdog::start(Command::new("rm").arg("-rf").arg(dir.path())),
            dir,
        };
        server.port = server.launch(port::free_port);
        server
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn pid(&self) -> u32 {
        self.running().as_ref().expect("the server was killed: restart it first").process.id()
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Kills the server with `SIGKILL` and waits until it is gone.
    pub fn kill(&self) {
        *self.running() = None;
    }

    /// Asks the server to stop with `SIGTERM`, and waits until it has.
    pub fn terminate(&self) -> ExitStatus {
        self.signal("TERM");
        let mut running = self.running().take().expect("it was just signalled");
        running.killer = None;
        running.process.wait().expect("wait for the server to exit")
    }

    /// What it has printed since its last start.
    pub fn output(&self) -> String {
        read_log(&self.dir().join(OUTPUT))
    }

    /// Kills the server if it runs, and starts it again on the same port and directory.
    pub fn restart(&self) {
        self.kill();
        self.launch(|| self.port);
    }

    /// Stops the process with `SIGSTOP`: its sockets stay open and nothing answers.
    pub fn freeze(&self) {
        let process = self.signal("STOP");
        // A signal is only sent, and the server runs on until each of its threads has taken it.
        let stopped = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::Pid(process), stopped).expect("wait for the server to stop");
    }

    pub fn thaw(&self) {
        self.signal("CONT");
    }

    fn running(&self) -> MutexGuard<'_, Option<Running>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn signal(&self, name: &str) -> Pid {
        let running = self.running();
        let process = &running.as_ref().expect("the server was killed: restart it first").process;
        let status = signal_command(name, process).status().expect("run sh");
        assert!(status.success(), "cannot send SIG{name} to the server");
        Pid::from_child(process)
    }

    fn launch(&self, choose_port: impl Fn() -> u16) -> u16 {
        let log = self.dir().join(OUTPUT);
        for _ in 0..START_ATTEMPTS {
            let port = choose_port();
            let mut running = Running::spawn((self.command)(port, self.dir()), &log);
            if running.prints(self.ready_line, &log) {
                *self.running() = Some(running);
                return port;
            }
        }
        panic!("the server exited {START_ATTEMPTS} times. Its last output:\n{}", read_log(&log));
    }
}

struct Running {
    process: Child,
    killer: Option<Watchdog>,
}

impl Running {
    fn spawn(mut command: Command, log: &Path) -> Self {
        let output = File::create(log).expect("create the server's log");
        command.stdin(Stdio::null()).stderr(output.try_clone().expect("share the log"));
        let process = command.stdout(output).spawn().unwrap_or_else(|error| {
            let program = command.get_program().display();
            panic!("cannot run {program}: {error}. Install it, or let scripts/test do so")
        });
        let killer = Some(Watchdog::start(&signal_command("KILL", &process)));
        Self { process, killer }
    }

    /// False if the process exits first.
    fn prints(&mut self, line: &str, log: &Path) -> bool {
        let deadline = Instant::now() + PATIENCE;
        while self.process.try_wait().expect("poll the server").is_none() {
            let output = read_log(log);
            if output.contains(line) {
                return true;
            }
            assert!(Instant::now() < deadline, "the server never printed {line:?}:\n{output}");
            thread::sleep(POLL_INTERVAL);
        }
        false
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // The watchdog goes first: once the server is reaped, its id may be given to a stranger.
        self.killer = None;
        stop(&mut self.process);
    }
}

/// A shell that runs a command if this process dies before dropping it. It waits on a pipe that
/// only we hold, which the kernel closes however we end.
struct Watchdog(Child);

impl Watchdog {
    fn start(last_will: &Command) -> Self {
        let shell = Command::new("sh")
            .args(["-c", r#"read -r _; exec "$@""#, "watchdog"])
            .arg(last_will.get_program())
            .args(last_will.get_args())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0) // Outlives a signal sent to the test's whole group.
            .spawn();
        Self(shell.expect("run sh"))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        stop(&mut self.0);
    }
}

/// Uses the shell's built-in, since small images have no `kill` program.
fn signal_command(name: &str, process: &Child) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!("kill -s {name} {}", process.id()));
    command
}

fn stop(process: &mut Child) {
    // Both fail only if it is already gone.
    let _ = process.kill();
    let _ = process.wait();
}

fn read_log(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).expect("read the server's log")).into_owned()
}
