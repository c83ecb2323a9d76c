//! Ranks that need no MPI: each has a socket to a relay, which sends every message to all.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use moe_core::{Backend, Error, ErrorKind, Result, Tensor};
use moe_dist::{Collectives, Ranks};

pub struct Sockets {
    pub stream: UnixStream,
    pub rank: usize,
    pub size: usize,
}

pub fn pair() -> (UnixStream, UnixStream) {
    UnixStream::pair().unwrap()
}

fn send(mut stream: &UnixStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&message.len().to_le_bytes(), message].concat())
}

fn receive(mut stream: &UnixStream) -> io::Result<Vec<u8>> {
    let mut length = [0; size_of::<usize>()];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; usize::from_le_bytes(length)];
    stream.read_exact(&mut message).map(|()| message)
}

/// Returns once a rank has left, and so fails the calls of the others.
pub fn relay(streams: Vec<UnixStream>) {
    while let Ok(messages) = streams.iter().map(receive).collect::<io::Result<Vec<_>>>() {
        if streams.iter().any(|stream| messages.iter().any(|message| send(stream, message).is_err())) {
            return;
        }
    }
}

impl Ranks for Sockets {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn all_gather(&self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let all = send(&self.stream, message)
            .and_then(|()| (0..self.size).map(|_| receive(&self.stream)).collect());
        all.map_err(|error| {
            Error::new(ErrorKind::Unavailable, "sockets", format!("a rank has left: {error}"))
        })
    }

    fn abort(&self, cause: &Error) {
        eprintln!("rank {} ends the job: {cause}", self.rank);
        std::process::exit(1);
    }
}

impl<B: Backend> Collectives<B> for Sockets {
    fn all_to_all(
        &self,
        outputs: &mut [Tensor<B>],
        _: &[usize],
        inputs: &[Tensor<B>],
        sent: &[usize],
    ) -> Result<()> {
        for (out, x) in outputs.iter_mut().zip(inputs) {
            let (bytes, row, mut start) = (x.to_bytes()?, x.shape()[1] * x.dtype().size(), 0);
            for (rank, rows) in sent.iter().enumerate() {
                let parts = self.all_gather(&bytes[start..][..rows * row])?;
                start += rows * row;
                if rank == self.rank {
                    *out = Tensor::from_bytes(x.device(), out.dtype(), &parts.concat(), out.shape())?;
                }
            }
        }
        Ok(())
    }

    fn all_reduce(&self, values: &mut Tensor<B>) -> Result<()> {
        let all: Vec<Vec<f32>> = self
            .all_gather(&values.to_bytes()?)?
            .iter()
            .map(|bytes| bytemuck::pod_collect_to_vec(bytes))
            .collect();
        let sums: Vec<f32> = (0..all[0].len()).map(|index| all.iter().map(|own| own[index]).sum()).collect();
        *values = Tensor::from_slice(values.device(), &sums, values.shape())?;
        Ok(())
    }
}
