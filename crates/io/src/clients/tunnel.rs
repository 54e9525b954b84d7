//! A way to Proxmox's API through the system's `ssh`, which is started again whenever it has ended.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::{Request, Response};
use rustls::ClientConfig;
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStderr, Command};
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep};
use url::Url;

use super::sockets::Http;
use super::{Body, Fault, Transport};
use kedge_sys::child_process::supervised;

/// Names a file for `ssh -F`, in place of the user's own config.
const CONFIG: &str = "KEDGE_SSH_CONFIG";
/// On the command line, these win over any config.
const OPTIONS: &str = "BatchMode=yes StrictHostKeyChecking=yes ExitOnForwardFailure=yes ConnectTimeout=8 \
    ServerAliveInterval=10 ServerAliveCountMax=3 ControlPath=none ForwardAgent=no ForwardX11=no \
    ForkAfterAuthentication=no ClearAllForwardings=no LogLevel=ERROR";
const LONGEST_LOGIN: Duration = Duration::from_secs(15);
/// Each endpoint is tried in turn, and none is helped by another login.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(2);

pub struct Tunnel {
    route: Route,
    state: Mutex<State>,
}

#[derive(Clone)]
struct Route {
    hosts: Vec<Url>,
    endpoints: Vec<Url>,
    tls: ClientConfig,
}

enum State {
    /// Kept here, so that the next request carries on a login whose own request was given up.
    LoggingIn(BoxFuture<'static, State>),
    Open(Session),
    Failed(Instant, Fault),
}

/// Each endpoint is forwarded to a socket in a private folder, so no other user of the bastion gets
/// through.
struct Session {
    ssh: Child,
    /// By the endpoint's host and port, against which its certificate is checked as ever.
    clients: BTreeMap<String, Arc<Http>>,
    _folder: TempDir,
}

impl Tunnel {
    pub fn new(hosts: &[Url], endpoints: &[Url], tls: ClientConfig) -> Self {
        let route = Route {
            hosts: hosts.to_vec(),
            endpoints: endpoints.to_vec(),
            tls,
        };
        Self {
            state: Mutex::new(State::LoggingIn(route.clone().log_in().boxed())),
            route,
        }
    }

    async fn client(&self, authority: &str) -> Result<Arc<Http>, Fault> {
        let mut state = self.state.lock().await;
        if state.needs_login() {
            *state = State::LoggingIn(self.route.clone().log_in().boxed());
        }
        loop {
            match &mut *state {
                State::LoggingIn(login) => *state = login.await,
                State::Failed(_, fault) => return Err(fault.clone()),
                State::Open(session) => {
                    let client = session.clients.get(authority).cloned();
                    return client.ok_or_else(|| {
                        Fault::Unreachable("the tunnel does not lead there".into())
                    });
                }
            }
        }
    }
}

impl State {
    fn needs_login(&mut self) -> bool {
        match self {
            Self::LoggingIn(_) => false,
            Self::Open(session) => !matches!(session.ssh.try_wait(), Ok(None)),
            Self::Failed(time, _) => time.elapsed() >= PAUSE_AFTER_FAILURE,
        }
    }
}

impl Route {
    async fn log_in(self) -> State {
        let mut failures = Vec::new();
        for host in &self.hosts {
            match self.log_in_to(host).await {
                Ok(session) => return State::Open(session),
                Err(why) => failures.push(format!("no tunnel through {}: {why}", host.authority())),
            }
        }
        State::Failed(Instant::now(), Fault::Unreachable(failures.join("; ")))
    }

    async fn log_in_to(
        &self,
        host: &Url,
    ) -> Result<Session, Box<dyn std::error::Error + Send + Sync>> {
        let folder = tempfile::Builder::new().prefix("kedge-tunnel-").tempdir()?;
        rustix::fs::chmod(folder.path(), rustix::fs::Mode::RWXU)?;
        let sockets: Vec<_> = (0..self.endpoints.len())
            .map(|index| folder.path().join(index.to_string()))
            .collect();
        let mut ssh = self.command(host, folder.path())?.spawn()?;
        let tail = tokio::spawn(stderr_tail(ssh.stderr.take().expect("it is piped")));
        let started = Instant::now();
        // ssh opens its sockets once it has logged in.
        while !sockets.iter().all(|socket| socket.exists()) {
            if ssh.try_wait()?.is_some() {
                drop(ssh);
                return Err(tail.await?.into());
            } else if started.elapsed() > LONGEST_LOGIN {
                return Err("the login takes too long".into());
            }
            sleep(Duration::from_millis(20)).await;
        }
        let client = |(endpoint, socket): (&Url, _)| {
            let client = Http::new(self.tls.clone(), |builder| builder.unix_socket(socket))?;
            Ok::<_, Fault>((endpoint.authority().to_owned(), Arc::new(client)))
        };
        let clients = self
            .endpoints
            .iter()
            .zip(sockets)
            .map(client)
            .collect::<Result<_, _>>()?;
        Ok(Session {
            ssh,
            clients,
            _folder: folder,
        })
    }

    fn command(&self, host: &Url, folder: &Path) -> std::io::Result<Command> {
        let mut command = supervised("ssh");
        command
            .current_dir(folder)
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        command.envs(
            ["HOME", "SSH_AUTH_SOCK"]
                .into_iter()
                .filter_map(|name| Some((name, std::env::var_os(name)?))),
        );
        if let Some(config) = std::env::var_os(CONFIG).filter(|path| !path.is_empty()) {
            command.arg("-F").arg(std::path::absolute(config)?);
        }
        command.args(OPTIONS.split(' ').flat_map(|option| ["-o", option]));
        for (index, endpoint) in self.endpoints.iter().enumerate() {
            let name = endpoint.host_str().unwrap_or_default();
            let port = endpoint.port().unwrap_or(443);
            command.args(["-L", &format!("./{index}:{name}:{port}")]);
        }
        command.args(["-N", "--", host.as_str()]);
        Ok(command)
    }
}

/// Reads on for as long as ssh runs, which a full pipe would stop.
async fn stderr_tail(stderr: ChildStderr) -> String {
    let mut lines = BufReader::new(stderr).split(b'\n');
    let mut last = [String::new(), String::new()];
    while let Ok(Some(line)) = lines.next_segment().await {
        last = [
            std::mem::take(&mut last[1]),
            String::from_utf8_lossy(&line).trim().to_owned(),
        ];
    }
    last.join(" ").trim().to_owned()
}

#[async_trait]
impl Transport for Tunnel {
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Body>, Fault> {
        let authority = request
            .uri()
            .authority()
            .map(ToString::to_string)
            .unwrap_or_default();
        self.client(&authority).await?.send(request).await
    }
}
