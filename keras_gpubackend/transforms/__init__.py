"""Tracing, gradients and vectorising: functions from functions to functions."""
