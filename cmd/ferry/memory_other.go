//go:build !linux

package main

func disableHugePages() {}

func releaseProgramPages() {}
