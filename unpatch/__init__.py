"""unpatch"""
