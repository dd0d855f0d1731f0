package main

import (
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// An answer is what a listener says to a connection.
type answer func(*net.TCPConn) string

func named(name string) answer { return func(*net.TCPConn) string { return name } }

func captured(name string) answer {
	return func(conn *net.TCPConn) string {
		dialled, err := originalDestination(conn)
		if err != nil {
			return name + " " + err.Error()
		}
		return name + " " + dialled.String()
	}
}

func serve(answer answer, ports ...string) error {
	for _, port := range ports {
		listener, err := net.Listen("tcp", ":"+port)
		if err != nil {
			return err
		}
		go func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					return
				}
				_, _ = io.WriteString(conn, answer(conn.(*net.TCPConn))) // the caller reports a lost answer
				conn.Close()
			}
		}()
	}
	return nil
}

func serveUDP(name, address string) error {
	conn, err := net.ListenPacket("udp", address)
	if err != nil {
		return err
	}
	go func() {
		for buffer := make([]byte, 512); ; {
			_, from, err := conn.ReadFrom(buffer)
			if err != nil {
				return
			}
			_, _ = conn.WriteTo([]byte(name), from) // the caller reports a lost answer
		}
	}()
	return nil
}

// originalDestination asks the kernel, as Envoy does, where a redirected connection was going.
func originalDestination(conn *net.TCPConn) (netip.AddrPort, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return netip.AddrPort{}, err
	}
	level, from, to := unix.SOL_IPV6, 8, 24 // where the address lies in a sockaddr_in6
	if conn.LocalAddr().(*net.TCPAddr).IP.To4() != nil {
		level, from, to = unix.SOL_IP, 4, 8
	}
	var (
		sockaddr [unix.SizeofSockaddrInet6]byte
		size     = uint32(len(sockaddr))
		errno    unix.Errno
	)
	if err := raw.Control(func(fd uintptr) {
		_, _, errno = unix.Syscall6(unix.SYS_GETSOCKOPT, fd, uintptr(level), unix.SO_ORIGINAL_DST,
			uintptr(unsafe.Pointer(&sockaddr)), uintptr(unsafe.Pointer(&size)), 0)
	}); err != nil {
		return netip.AddrPort{}, err
	}
	if errno != 0 {
		return netip.AddrPort{}, errno
	}
	address, _ := netip.AddrFromSlice(sockaddr[from:to])
	return netip.AddrPortFrom(address, binary.BigEndian.Uint16(sockaddr[2:])), nil
}
