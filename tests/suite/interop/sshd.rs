//! A real sshd on loopback, with the keys `host` and `authorized` of a folder.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use crate::support::programs::{Run, program};

const SSHD: &str = "/usr/sbin/sshd";

pub struct Sshd {
    pub port: u16,
    connections: Arc<Mutex<Vec<TcpStream>>>,
}

impl Sshd {
    /// Starts one for each connection, as inetd does, so that none outlives the test.
    pub fn start(folder: &Path, more_config: &str) -> Self {
        let (root, file) = (folder.display(), folder.join("sshd_config"));
        let config = format!(
            "HostKey {root}/host\nAuthorizedKeysFile {root}/authorized\nStrictModes no\nUsePAM no\nPermitUserRC no\n\
             AuthenticationMethods publickey\nSetEnv HOME={root}\n{more_config}"
        );
        std::fs::write(&file, config).unwrap();
        // Run as root, this also says if /run/sshd is missing.
        program(SSHD, folder).arg("-tf").arg(&file).succeed();
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.to_owned());
        let sshd = Self { port: listener.local_addr().unwrap().port(), connections: Arc::default() };
        let connections = sshd.connections.clone();
        std::thread::spawn(move || {
            for socket in listener.incoming().map_while(Result::ok) {
                let [input, output, kept] = [(); 3].map(|()| socket.try_clone().unwrap());
                connections.lock().unwrap().push(kept);
                let mut sshd = program(SSHD, &folder);
                sshd.arg("-ief")
                    .arg(&file)
                    .stdin(OwnedFd::from(input))
                    .stdout(OwnedFd::from(output))
                    .stderr(Stdio::null());
                std::thread::spawn(move || sshd.status().and_then(|_| socket.shutdown(Shutdown::Both)));
            }
        });
        sshd
    }

    pub fn logins(&self) -> usize {
        self.connections.lock().unwrap().len()
    }

    pub fn cut(&self) {
        self.connections.lock().unwrap().iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.cut();
    }
}
