//! The time zone and date order that PostgreSQL gives a client which asks for none.
//!
//! sqlx names its own in every login. `RESET` then returns to those, and only a superuser can read
//! the server's files. So a short login that names neither hears them from the server.

use std::{collections::HashMap, io};

use bytes::BytesMut;
use futures_util::FutureExt;
use percent_encoding::percent_decode_str;
use postgres_protocol::{
    authentication::{
        md5_hash,
        sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256},
    },
    message::{backend::Message, frontend},
};
use sqlx::{
    ConnectOptions, Error, Result,
    postgres::{PgConnectOptions, PgSslMode},
};
use sqlx_core::net::{
    self, BufferedSocket, Socket, SocketHost, SocketIntoBox,
    tls::{self, CertificateInput, TlsConfig},
};
use url::Url;

/// No message of a login comes near this.
const MAX_MESSAGE_BYTES: usize = 1 << 20;

pub struct Defaults {
    pub time_zone: String,
    /// How to read `01/02/03`: `DMY`, `MDY` or `YMD`.
    pub date_order: String,
}

impl Defaults {
    pub async fn ask(options: &PgConnectOptions) -> Result<Self> {
        // Only this URL shows the password and certificates. It panics on some names, hence these.
        let url = options.clone().username("user").host("localhost").to_url_lossy();
        let mut wire = Wire::open(options, &url).await?;
        let mut reported = log_in(&mut wire, options, &url).await?;
        wire.send(|out| {
            frontend::terminate(out);
            Ok(())
        })
        .await?;
        // The server hangs up once this session no longer counts against a connection limit.
        while wire.receive().await.is_ok() {}
        let mut take = |name| {
            reported.remove(name).ok_or_else(|| unexpected(&format!("it reported no {name}")))
        };
        let date_order = take("DateStyle")?.rsplit([',', ' ']).next().unwrap_or_default().into();
        Ok(Self { time_zone: take("TimeZone")?, date_order })
    }
}

/// Returns the settings that the server reports.
async fn log_in(
    wire: &mut Wire,
    options: &PgConnectOptions,
    url: &Url,
) -> Result<HashMap<String, String>> {
    let user = options.get_username();
    let password: Vec<u8> = percent_decode_str(url.password().unwrap_or_default()).collect();
    let startup = [
        ("user", Some(user)),
        ("database", options.get_database()),
        ("options", options.get_options()),
    ];
    let startup: Vec<_> =
        startup.iter().filter_map(|&(name, value)| Some((name, value?))).collect();
    wire.send(|out| frontend::startup_message(startup, out)).await?;
    let mut scram = ScramSha256::new(&password, ChannelBinding::unsupported());
    let mut reported = HashMap::new();
    loop {
        match wire.receive().await? {
            Message::AuthenticationCleartextPassword => {
                wire.send(|out| frontend::password_message(&password, out)).await?;
            }
            Message::AuthenticationMd5Password(body) => {
                let hash = md5_hash(user.as_bytes(), &password, body.salt());
                wire.send(|out| frontend::password_message(hash.as_bytes(), out)).await?;
            }
            Message::AuthenticationSasl(_) => {
                wire.send(|out| {
                    frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), out)
                })
                .await?;
            }
            Message::AuthenticationSaslContinue(body) => {
                scram.update(body.data())?;
                wire.send(|out| frontend::sasl_response(scram.message(), out)).await?;
            }
            Message::AuthenticationSaslFinal(body) => scram.finish(body.data())?,
            Message::ParameterStatus(body) => {
                reported.insert(body.name()?.into(), body.value()?.into());
            }
            Message::ReadyForQuery(_) => return Ok(reported),
            Message::AuthenticationOk | Message::BackendKeyData(_) | Message::NoticeResponse(_) => {
            }
            _ => return Err(unexpected("it refused the login that asks for its time zone")),
        }
    }
}

struct Wire(BufferedSocket<Box<dyn Socket>>);

impl Wire {
    /// Takes the same route as sqlx, under the same checks of the server's certificate.
    async fn open(options: &PgConnectOptions, url: &Url) -> Result<Self> {
        let setting = |name| url.query_pairs().find(|(key, _)| key == name).map(|(_, value)| value);
        let (host, port) = (options.get_host().trim_matches(['[', ']']), options.get_port());
        let directory = options.get_socket().map(|path| path.display().to_string());
        let socket = match directory.or_else(|| host.starts_with('/').then(|| host.into())) {
            Some(path) => {
                net::connect_uds(format!("{path}/.s.PGSQL.{port}"), SocketIntoBox).await?
            }
            None => {
                let address = setting("hostaddr").unwrap_or(host.into());
                net::connect_tcp(SocketHost::Str(&address), port, SocketIntoBox).await?
            }
        };
        let (mut plain, mode) = (Self(BufferedSocket::new(socket)), options.get_ssl_mode());
        if matches!(mode, PgSslMode::Disable | PgSslMode::Allow) {
            return Ok(plain);
        }
        plain
            .send(|out| {
                frontend::ssl_request(out);
                Ok(())
            })
            .await?;
        match (plain.0.read_buffered(1).await?[0], mode) {
            (b'S', _) => {}
            (b'N', PgSslMode::Prefer) => return Ok(plain),
            _ => return Err(unexpected("it does not offer TLS")),
        }
        let [root, certificate, key] = ["sslrootcert", "sslcert", "sslkey"].map(|name| {
            setting(name).map(|value| match value.strip_prefix("file: ") {
                Some(path) => CertificateInput::File(path.into()),
                None => CertificateInput::Inline(value.as_bytes().into()),
            })
        });
        let connector = tls::connector(TlsConfig {
            accept_invalid_certs: !matches!(mode, PgSslMode::VerifyCa | PgSslMode::VerifyFull),
            accept_invalid_hostnames: !matches!(mode, PgSslMode::VerifyFull),
            root_cert_path: root.as_ref(),
            client_cert_path: certificate.as_ref(),
            client_key_path: key.as_ref(),
        })
        .await?;
        // Boxed, or the compiler cannot prove that it is `Send`.
        let handshake =
            tls::handshake(plain.0.into_inner(), host, &connector, SocketIntoBox).boxed();
        Ok(Self(BufferedSocket::new(handshake.await?)))
    }

    async fn send(&mut self, write: impl FnOnce(&mut BytesMut) -> io::Result<()>) -> Result<()> {
        let mut message = BytesMut::new();
        write(&mut message)?;
        self.0.write_buffer_mut().put_slice(&message);
        Ok(self.0.flush().await?)
    }

    /// A message is a tag, then a length that counts itself.
    async fn receive(&mut self) -> Result<Message> {
        let malformed = || unexpected("it does not speak PostgreSQL's protocol");
        let mut bytes = self.0.read_buffered(5).await?;
        let length = u32::from_be_bytes([bytes[1], bytes[2], bytes[3], bytes[4]]) as usize;
        if !(4..=MAX_MESSAGE_BYTES).contains(&length) {
            return Err(malformed());
        }
        bytes.unsplit(self.0.read_buffered(length - 4).await?);
        Message::parse(&mut bytes)?.ok_or_else(malformed)
    }
}

fn unexpected(what: &str) -> Error {
    Error::Protocol(what.into())
}
