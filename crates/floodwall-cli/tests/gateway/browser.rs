//! Headless Chromium, driven through the DevTools protocol on a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

const PATIENCE: Duration = Duration::from_secs(60);

/// Chromium takes commands on descriptor 3, answers on 4, and exits when 3 closes. As root it
/// starts only without its sandbox.
const LAUNCH: &str = r#"
    [ "$(id -u)" = 0 ] && set -- --no-sandbox "$@"
    exec chromium --remote-debugging-pipe --headless --disable-gpu --disable-quic --no-first-run \
        --disable-background-networking --disable-component-update --disable-sync \
        --disable-dev-shm-usage --window-size=1200,1100 "$@" 3<&0 4>&1 </dev/null >&2
"#;

pub struct Browser {
    process: Child,
    commands: ChildStdin,
    messages: Receiver<Value>,
    session: Option<Value>,
    last_id: u64,
    dir: TempDir,
}

impl Browser {
    pub fn open(url: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let mut process = Command::new("sh")
            .args(["-c", LAUNCH, "sh", &format!("--user-data-dir={}", dir.path().display())])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(std::fs::File::create(dir.path().join("output.log")).unwrap())
            .spawn()
            .unwrap();
        let commands = process.stdin.take().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let (sender, messages) = channel();
        std::thread::spawn(move || {
            let mut answers = answers.split(0).map_while(Result::ok);
            answers.try_for_each(|answer| sender.send(serde_json::from_slice(&answer).unwrap()))
        });
        let mut browser = Self { process, commands, messages, session: None, last_id: 0, dir };
        let tab = browser.call("Target.createTarget", json!({ "url": "about:blank" }));
        let attach = json!({ "targetId": tab["targetId"], "flatten": true });
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({ "id": self.last_id, "method": method, "params": params });
        if let Some(session) = &self.session {
            command["sessionId"] = session.clone();
        }
        // A failed write shows below, with Chromium's output.
        let _ = self.commands.write_all(format!("{command}\0").as_bytes());
        while let Ok(mut message) = self.messages.recv_timeout(PATIENCE) {
            if message["id"] == self.last_id {
                assert!(message["error"].is_null(), "{command} failed: {message}");
                return message["result"].take();
            }
        }
        let output = std::fs::read_to_string(self.dir.path().join("output.log")).unwrap();
        panic!("chromium did not answer {method}. scripts/test installs it. Its output:\n{output}");
    }

    /// The value of a JavaScript expression in the page.
    pub fn eval(&mut self, expression: &str) -> Value {
        let params = json!({ "expression": expression, "returnByValue": true });
        let mut answer = self.call("Runtime.evaluate", params);
        assert!(answer["exceptionDetails"].is_null(), "{expression} threw: {answer}");
        answer["result"]["value"].take()
    }

    /// Waits until the element that `selector` finds is visible and its text contains `text`.
    #[track_caller]
    pub fn wait_for(&mut self, selector: &str, text: &str) {
        let shown = format!(
            "[...document.querySelectorAll({})].some(e => e.checkVisibility() && e.innerText.includes({}))",
            json!(selector),
            json!(text)
        );
        testbed::wait_until(&format!("{selector} shows {text:?}"), || self.eval(&shown) == true);
    }

    /// Types into the focused field, and presses Enter.
    pub fn enter(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text }));
        self.call("Input.dispatchKeyEvent", json!({ "type": "char", "text": "\r" }));
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Asked to close, Chromium ends its helper processes before their directory is removed.
        let _ = self.commands.write_all(b"{\"id\":0,\"method\":\"Browser.close\"}\0");
        while self.messages.recv_timeout(PATIENCE).is_ok() {}
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
