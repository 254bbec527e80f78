//! A listening socket: its limits on connections, URLs and slow clients, and its drain.

use std::{
    convert::Infallible,
    io,
    net::SocketAddr,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use arc_swap::ArcSwap;
use hyper::{
    Request,
    body::Incoming,
    header::{CONNECTION, HeaderValue},
    http::request::Parts,
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, SemaphorePermit},
    time::{Instant, sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::{
    arrival::{Arrival, Watched},
    hosts::Hosts,
    problem::Problem,
    routes::{Routes, Urgency},
    tls::{Greeted, PortTls, UseHttps},
    upload::discard_rest,
};
use crate::gateway::{config::Config, logs::Throttle};

const BACKLOG: u32 = 4096;
/// Bounds a request's head, and what waits in a connection's write buffer.
const BUFFER_BYTES: usize = 64 << 10;
/// Connections past the limit. Each gets one answer, a refusal unless the request is urgent, since
/// closing a socket with unread data would lose it. Any more are just closed.
const MAX_SPARES: u32 = 256;
/// How often a connection checks for a stalled client and for a drain.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// Or `client_timeout`, if that is shorter.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Port {
    pub address: SocketAddr,
    listener: TcpListener,
    rules: Arc<Rules>,
}

struct Rules {
    setting: &'static str,
    address: SocketAddr,
    tls: Arc<PortTls>,
    /// The tasks of the connections within `max_connections`.
    connections: TaskTracker,
    spares: Arc<Semaphore>,
    /// Half of the spares, so that the rest stay free for what those requests wait for.
    waiting_spares: Semaphore,
    /// Each answer is its connection's last.
    draining: AtomicBool,
    /// The port stops accepting, and idle connections are closed.
    closing: CancellationToken,
}

/// All that a reload changes, so that a request gets it with one load.
struct Terms<R> {
    hosts: Hosts,
    max_url_bytes: usize,
    client_timeout: Duration,
    max_connections: usize,
    routes: Arc<R>,
}

pub struct Serving<R> {
    accepting: TaskTracker,
    rules: Arc<Rules>,
    terms: Arc<ArcSwap<Terms<R>>>,
}

impl Port {
    pub fn bind(config: &Config, setting: &'static str, address: SocketAddr) -> Result<Self> {
        let listener = listen(address).map_err(|error| {
            let flag = setting.replace('_', "-");
            let fix = format!("choose another address with `{setting}` or --{flag}");
            config.fault(&[], format!("cannot listen on {address}: {error}; {fix}"))
        })?;
        let address = listener.local_addr()?;
        let rules = Rules {
            setting,
            address,
            tls: PortTls::off(setting),
            connections: TaskTracker::new(),
            spares: Arc::new(Semaphore::new(MAX_SPARES as usize)),
            waiting_spares: Semaphore::new(MAX_SPARES as usize / 2),
            draining: AtomicBool::new(false),
            closing: CancellationToken::new(),
        };
        Ok(Self { address, listener, rules: Arc::new(rules) })
    }

    pub fn tls(&self) -> Arc<PortTls> {
        self.rules.tls.clone()
    }

    pub fn serve<R: Routes>(self, config: &Config, routes: Arc<R>) -> Serving<R> {
        let terms = Arc::new(ArcSwap::from_pointee(Terms::new(config, self.address, routes)));
        let (rules, accepting) = (self.rules.clone(), TaskTracker::new());
        accepting.spawn(self.accept(terms.clone()));
        accepting.close();
        Serving { accepting, rules, terms }
    }

    async fn accept(self, terms: Arc<ArcSwap<Terms<impl Routes>>>) {
        let Self { listener, rules, .. } = self;
        let open = metrics::gauge!("floodwall_http_connections", "port" => rules.setting);
        let take = |stream| {
            let has_room = rules.connections.len() < terms.load().max_connections;
            let (own, terms, open) = (rules.clone(), terms.clone(), open.clone());
            if has_room {
                rules.connections.spawn(async move {
                    open.increment(1);
                    attend(stream, &own, &terms, false).await;
                    open.decrement(1);
                });
            } else if let Ok(spare) = rules.spares.clone().try_acquire_owned() {
                tokio::spawn(async move {
                    attend(stream, &own, &terms, true).await;
                    drop(spare);
                });
            }
        };
        let warnings = Throttle::default();
        while let Some(accepted) = rules.closing.run_until_cancelled(listener.accept()).await {
            match accepted {
                Ok((stream, _)) => take(stream),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if warnings.allows() {
                        tracing::warn!(%error, "cannot accept a connection");
                    }
                    // Most likely out of files, which only time can free.
                    sleep(Duration::from_millis(50)).await;
                }
            }
        }
        // Closing the socket would reset the connections that the kernel has already taken.
        let Ok(listener) = listener.into_std() else { return };
        let queued = listener.incoming().take(BACKLOG as usize).map_while(Result::ok);
        let adopt = |stream: std::net::TcpStream| {
            stream.set_nonblocking(true).and_then(|()| TcpStream::from_std(stream))
        };
        queued.flat_map(adopt).for_each(take);
    }
}

impl<R> Serving<R> {
    /// Requests that have begun finish as they were. Open connections get the new terms.
    pub fn switch(&self, config: &Config, routes: Arc<R>) {
        self.terms.store(Terms::new(config, self.rules.address, routes).into());
    }

    pub fn routes(&self) -> Arc<R> {
        self.terms.load().routes.clone()
    }

    /// From now on, every answer tells its client to reconnect.
    pub fn end_keep_alive(&self) {
        self.rules.draining.store(true, Relaxed);
    }

    /// Stops accepting, and lets requests finish. Returns how many connections outlasted `patience`.
    pub async fn drain(&self, patience: Duration) -> usize {
        self.end_keep_alive();
        let Rules { closing, connections, spares, .. } = &*self.rules;
        closing.cancel();
        let closed = async {
            self.accepting.wait().await;
            connections.close();
            connections.wait().await;
            drop(spares.acquire_many(MAX_SPARES).await);
        };
        let _ = timeout(patience, closed).await;
        connections.len()
    }
}

impl<R> Terms<R> {
    fn new(config: &Config, address: SocketAddr, routes: Arc<R>) -> Self {
        Self {
            hosts: Hosts::new(config, address),
            max_url_bytes: config.max_url_bytes.0,
            client_timeout: config.client_timeout.0,
            max_connections: config.max_connections.get() as usize,
            routes,
        }
    }

    fn for_routes<Other>(&self, routes: Other) -> Terms<Other> {
        let Self { max_url_bytes, client_timeout, max_connections, .. } = *self;
        let (hosts, routes) = (self.hosts.clone(), routes.into());
        Terms { hosts, max_url_bytes, client_timeout, max_connections, routes }
    }

    fn admit(&self, request: &Parts) -> Result<(), Problem> {
        if request.uri.path_and_query().is_some_and(|url| url.as_str().len() > self.max_url_bytes) {
            return Err(Problem::url_too_long(self.max_url_bytes));
        }
        self.hosts.check(request)
    }
}

impl Rules {
    /// Callers who wait for a load can fill the port, and must not keep out the one who runs it.
    fn admit_past_the_limit(
        &self,
        urgency: Urgency,
    ) -> Result<Option<SemaphorePermit<'_>>, Problem> {
        let detail = "the port has `max_connections` open; reuse connections, or raise it";
        let full = || Problem::unavailable("too-many-connections", detail);
        match urgency {
            Urgency::Ordinary => Err(full()),
            Urgency::PartOfLoad => self.waiting_spares.try_acquire().map(Some).map_err(|_| full()),
            Urgency::LeaseStep => Ok(None),
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On Windows the option would let two servers share the port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// Serves one connection, after its handshake if the port speaks TLS.
async fn attend(
    stream: TcpStream,
    rules: &Rules,
    terms: &ArcSwap<Terms<impl Routes>>,
    is_spare: bool,
) {
    // This fails only if the client has gone, which the first read finds too.
    let _ = stream.set_nodelay(true);
    let Some(handshake) = rules.tls.handshake() else {
        return converse(stream, rules, terms, is_spare).await;
    };
    let mut greeting = Box::pin(handshake.greet(stream));
    let patience = HANDSHAKE_TIMEOUT.min(terms.load().client_timeout);
    let deadline = Instant::now() + patience;
    let greeted = loop {
        match timeout(WATCH_INTERVAL.min(patience), &mut greeting).await {
            Ok(greeted) => break greeted,
            Err(_) if is_spare || rules.closing.is_cancelled() || Instant::now() >= deadline => {
                return;
            }
            Err(_) => {}
        }
    };
    drop(greeting);
    match greeted {
        Some(Greeted::Encrypted(stream)) => converse(stream, rules, terms, is_spare).await,
        Some(Greeted::Plain(stream)) => {
            let terms = ArcSwap::from_pointee(terms.load().for_routes(UseHttps));
            converse(stream, rules, &terms, is_spare).await
        }
        None => {}
    }
}

/// Answers a connection's requests. No request sets a timer or reads a clock: it counts a step as it starts
/// and another as it is answered, and the watch closes a connection whose count stays even and
/// still. That covers an idle client, a slow sender and a slow reader alike.
async fn converse<R: Routes>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    rules: &Rules,
    terms: &ArcSwap<Terms<R>>,
    is_spare: bool,
) {
    let (steps, arrival) = (&AtomicU32::new(0), &Arrival::default());
    let step = move || steps.store(steps.load(Relaxed).wrapping_add(1), Relaxed);
    let service = service_fn(move |request: Request<Incoming>| {
        let (mut request, mut body) = request.into_parts();
        async move {
            step();
            // A thread has few quick guards. Held by waiting requests, they would slow every `ArcSwap`.
            let terms = terms.load_full();
            let routes = &*terms.routes;
            let place = match is_spare {
                true => rules.admit_past_the_limit(routes.urgency(&request)),
                false => Ok(None),
            };
            let answer = match place.and_then(|place| terms.admit(&request).map(|()| place)) {
                Ok(_place) => routes.answer(&mut request, &mut body).await,
                Err(problem) => Err(problem),
            };
            step();
            arrival.answered(&body);
            discard_rest(&request.headers, body);
            let mut response = answer.unwrap_or_else(Problem::into_response);
            if rules.draining.load(Relaxed) {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    let mut http = http1::Builder::new();
    http.header_read_timeout(None).max_buf_size(BUFFER_BYTES).writev(false);
    http.half_close(R::OUTLIVES_CLIENT).keep_alive(!is_spare);
    let stream = TokioIo::new(Watched { stream, arrival });
    let mut connection = pin!(http.serve_connection(stream, service));

    let client_timeout = || terms.load().client_timeout;
    let interval = WATCH_INTERVAL.min(client_timeout() / 2);
    let (mut seen, mut still_since) = (0, Instant::now());
    while timeout(interval, connection.as_mut()).await.is_err() {
        let count = steps.load(Relaxed);
        if is_spare && count == 0 {
            return;
        }
        if count != seen || count % 2 == 1 {
            (seen, still_since) = (count, Instant::now());
        } else if still_since.elapsed() >= client_timeout() {
            return;
        } else if rules.closing.is_cancelled() && !arrival.has_begun() {
            // A client in steady use is left to learn of the close from its next answer.
            connection.as_mut().graceful_shutdown();
        }
    }
}
