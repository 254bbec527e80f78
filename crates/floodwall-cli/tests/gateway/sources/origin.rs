use std::{
    fs,
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    sync::Arc,
    thread,
};

use rustls::{ServerConfig, ServerConnection, pki_types::PrivateKeyDer};
use testbed::wait_until;

use super::{escaped, fails};
use crate::harness::{ConfigFile, Gateway, Origin, printed};

fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

fn table(name: &str, url: &str) -> String {
    format!("[cache.{name}]\norigin = '{url}'\nkey = 'text'\nmax_result_bytes = 1000\n")
}

#[test]
fn a_key_is_one_segment_and_the_body_passes_unchanged() {
    let origin = Origin::start();
    origin.set("..%2Fa%3Fb%23%25%20%0D%0A%C3%A9", 200, "image/png", [0, 255]);
    let gateway = Gateway::start(&origin.config());
    let reply = gateway.get(&format!("/page/{}", escaped("../a?b#% \r\né")));
    assert_eq!((reply.header("content-type"), &*reply.body), ("image/png", &[0, 255][..]));
    assert_eq!(gateway.get("/page/other").problem(), "404 absent");
    for path in ["/page/.", "/page/..", "/page/%2E%2e", "/page?key=", "/page?key=.."] {
        assert_eq!(gateway.get(path).status, 400, "{path}");
    }
    assert_eq!(origin.requests(), 2);
}

#[test]
fn a_login_is_sent_and_any_answer_but_a_whole_200_or_a_404_fails() {
    let (listener, port) = listen();
    let endless = format!("200 OK\r\n\r\n{}", "x".repeat(1001));
    let cases = [
        ("moved", "302 Found\r\nLocation: /whole/1\r\n\r\n".into(), "redirects are not followed"),
        ("broken", "500 Oops\r\n\r\n".into(), "answered 500"),
        ("zipped", "200 OK\r\nContent-Encoding: gzip\r\n\r\n".into(), "compressed"),
        ("packed", "200 OK\r\nTransfer-Encoding: gzip, chunked\r\n\r\n".into(), "compressed"),
        ("short", "200 OK\r\nContent-Length: 9\r\n\r\nx".into(), "broke off"),
        ("endless", endless, "larger than 1000 bytes"),
    ];
    let url = |name| format!("http://a%40b:${{SECRET}}@127.0.0.1:{port}/{name}/{{key}}");
    let gateway =
        Gateway::start(&cases.each_ref().map(|case| table(case.0, &url(case.0))).concat());
    for (name, answer, cause) in &cases {
        thread::scope(|scope| {
            let server = scope.spawn(|| {
                let (mut stream, _) = listener.accept().unwrap();
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                write!(stream, "HTTP/1.1 {answer}").unwrap();
                assert!(head.contains(&"authorization: Basic YUBiOmh1bnRlcjItc2VjcmV0".into()));
                // Kept open, so that the limit must act before the body ends.
                (*name == "endless").then_some(stream)
            });
            fails(&gateway, name, "1", cause);
            server.join().unwrap();
        });
    }
}

#[test]
fn a_bad_template_is_refused() {
    for (url, cause) in [
        ("ftp://127.0.0.1/{key}", "must start with http"),
        ("http://{key}/a", "not in its host"),
        ("http://127.0.0.1:1/a", "does not use the key"),
        ("http://127.0.0.1:1/{id}", "a part of the key: {key}"),
        ("http://127.0.0.1:1/{key", "a part of the key: {key}"),
        ("http://127.0.0.1:1/a b/{key}", "not a valid URL"),
        ("http://me:${SECRET}/@127.0.0.1:1/{key}", "write / as %2F"),
    ] {
        let message = ConfigFile::new(table("page", url)).run("check", &[]).unwrap_err();
        assert!(message.contains(cause) && !message.contains("origin: origin"), "{url}: {message}");
    }
}

#[test]
fn an_https_origin_needs_a_trusted_certificate() {
    let certified = || rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let (ours, other) = (certified(), certified());
    let key = PrivateKeyDer::Pkcs8(ours.signing_key.serialize_der().into());
    #[allow(deprecated, reason = "ring is the only provider that is built")]
    let tls = ServerConfig::builder().with_no_client_auth();
    let tls = Arc::new(tls.with_single_cert(vec![ours.cert.der().clone()], key).unwrap());
    let (listener, port) = listen();
    let server = thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(2) {
            let _ = ServerConnection::new(tls.clone()).unwrap().complete_io(&mut stream);
        }
    });
    let config = ConfigFile::new(table("page", &format!("https://127.0.0.1:{port}/{{key}}")));
    let roots = tempfile::NamedTempFile::new().unwrap();
    let check = |trusted: &rcgen::Certificate| {
        fs::write(&roots, trusted.pem()).unwrap();
        printed(
            config.floodwall().env("SSL_CERT_FILE", roots.path()).args(["check", "floodwall.toml"]),
        )
    };
    check(&ours.cert).unwrap();
    assert!(check(&other.cert).unwrap_err().contains("invalid peer certificate"));
    wait_until("both handshakes end", || server.is_finished());
}
