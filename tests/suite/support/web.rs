//! Plain HTTP on loopback: a client, and a receiver that keeps what it is sent.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde_json::Value;

/// `line` is the method and the path. Gives the status and the body.
pub fn request(origin: &str, line: &str, headers: &[(&str, &str)], body: &str) -> (u16, String) {
    let mut head = format!("{line} HTTP/1.1\r\nHost: localhost\r\n");
    for (name, value) in headers.iter() {
        head += &format!("{name}: {value}\r\n");
    }
    if !headers.iter().any(|(name, _)| *name == "Content-Length") {
        head += &format!("Content-Length: {}\r\n", body.len());
    }
    let (mut stream, mut reply) = (
        TcpStream::connect(origin.trim_start_matches("http://")).unwrap(),
        String::new(),
    );
    stream
        .write_all(format!("{head}\r\n{body}").as_bytes())
        .unwrap();
    stream.read_to_string(&mut reply).unwrap();
    (
        reply[9..12].parse().unwrap(),
        reply.split_once("\r\n\r\n").unwrap().1.to_owned(),
    )
}

#[derive(Debug, Clone)]
pub struct Post {
    pub path: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub answer: u16,
}

pub struct Receiver {
    pub url: String,
    answer: Arc<AtomicU16>,
    posts: Arc<Mutex<Vec<Post>>>,
}

impl Post {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }

    fn read(stream: &TcpStream, answer: u16) -> Option<Self> {
        let mut reader = BufReader::new(stream);
        let mut lines = (&mut reader)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty());
        let path = lines.next()?.split(' ').nth(1)?.to_owned();
        let header = |line: String| {
            line.split_once(": ")
                .map(|(name, value)| (name.to_lowercase(), value.to_owned()))
        };
        let (headers, mut body): (BTreeMap<_, _>, _) =
            (lines.filter_map(header).collect(), String::new());
        reader
            .take(
                headers
                    .get("content-length")
                    .map_or(Ok(0), |it| it.parse())
                    .ok()?,
            )
            .read_to_string(&mut body)
            .ok()?;
        Some(Self {
            path,
            headers,
            body,
            answer,
        })
    }
}

impl Receiver {
    pub fn start() -> Self {
        Self::replying(|_| None)
    }

    /// `reply` may give a status and a JSON body, in place of the usual answer.
    pub fn replying(mut reply: impl FnMut(&Post) -> Option<(u16, Value)> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let receiver = Self {
            url,
            answer: Arc::new(200.into()),
            posts: Arc::default(),
        };
        let (answer, posts) = (receiver.answer.clone(), receiver.posts.clone());
        std::thread::spawn(move || {
            for mut stream in listener.incoming().map_while(Result::ok) {
                let Some(mut post) = Post::read(&stream, answer.load(Relaxed)) else {
                    continue;
                };
                let (status, body) = match reply(&post) {
                    Some((status, body)) => (status, body.to_string()),
                    None => (post.answer, String::new()),
                };
                post.answer = status;
                posts.lock().unwrap().push(post);
                let _ = write!(
                    stream,
                    "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        receiver
    }

    pub fn answer(&self, status: u16) {
        self.answer.store(status, Relaxed);
    }

    /// Those to paths that start so, and that were given this answer.
    pub fn posts(&self, path: &str, answer: u16) -> Vec<Post> {
        let posts = self.posts.lock().unwrap();
        posts
            .iter()
            .filter(|post| post.path.starts_with(path) && post.answer == answer)
            .cloned()
            .collect()
    }
}
