"""Forward and backward passes over token trees, and optimiser steps."""
