package main

import (
	"flag"
	"log"
	"net"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"
)

// The server is a child process, so that a replay can empty its caches by restarting it.
var server struct {
	process *os.Process
	ended   chan error
}

// startServer runs the command that follows the flags, and waits until it listens.
func startServer() {
	command := exec.Command(flag.Arg(0), flag.Args()[1:]...)
	command.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	command.Stderr = os.Stderr
	ended := make(chan error, 1)
	started := make(chan error)
	go func() {
		// The death signal comes when the thread that started the child ends.
		runtime.LockOSThread()
		started <- command.Start()
		ended <- command.Wait()
	}()
	check(<-started)
	server.process, server.ended = command.Process, ended

	for start := time.Now(); time.Since(start) < stallMax && len(ended) == 0; time.Sleep(10 * time.Millisecond) {
		if probe, err := net.Dial("tcp", *address); err == nil {
			check(probe.Close())
			return
		}
	}
	log.Fatal("the server did not start")
}

func stopServer(signal os.Signal) {
	check(server.process.Signal(signal))
	await(server.ended)
}
